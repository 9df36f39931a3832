// Work for the host that takes its turn in a device's stream, so that the caller need not wait.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <span>
#include <vector>

namespace lossd {

// Bytes of device memory that the host wants.
struct Fetch {
  void* to;
  const void* from;
  int64_t bytes;
};

// `work` may run, and be destroyed, on a thread of the driver's. It must own all that it touches,
// including where `inputs` land, and must own no device memory.
struct HostTask {
  std::vector<Fetch> inputs;
  std::vector<std::span<char>> outputs = {};  // on the device; `work` gets host stand-ins to fill
  std::function<void(std::span<const std::span<char>>)> work;

  // Told of an exception from `work` that cannot reach the caller of Enqueue, who has gone on.
  std::function<void(std::exception_ptr)> on_failure = nullptr;

  // For backends, once every address is the host's.
  void Run() const {
    for (const Fetch& input : inputs) {
      if (input.bytes > 0) std::memcpy(input.to, input.from, input.bytes);
    }
    work(outputs);
  }

  // Run, for a thread that has nobody to throw to. A failure leaves NaN in the outputs, and a line
  // on the standard error.
  void RunDetached() const noexcept {
    try {
      Run();
    } catch (const std::exception& error) {
      for (const std::span<char> output : outputs) std::fill(output.begin(), output.end(), '\xff');
      std::fprintf(stderr, "lossd: a formula failed, so its outputs are NaN: %s\n", error.what());
      if (on_failure) on_failure(std::current_exception());
    }
  }
};

}  // namespace lossd
