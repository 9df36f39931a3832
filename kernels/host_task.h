// Work for the host that takes its turn in a device's stream, so that the caller need not wait.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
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

  // For backends, once every address is the host's. There is nobody to throw to, so a failure
  // leaves NaN.
  void Run() const noexcept {
    for (const Fetch& input : inputs) {
      if (input.bytes > 0) std::memcpy(input.to, input.from, input.bytes);
    }
    try {
      work(outputs);
    } catch (const std::exception&) {
      for (const std::span<char> output : outputs) std::fill(output.begin(), output.end(), '\xff');
    }
  }
};

}  // namespace lossd
