// One thread's copies between messages and a device.
#pragma once

#include <string>
#include <string_view>

#include "kernels/backend.h"

namespace lossd::wire {

inline constexpr int64_t kChunkBytes = 1 << 20;

// Borrows a stream and a pinned buffer of its own, so that it waits for nobody else's work.
class Mover {
 public:
  explicit Mover(Device device);
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover();

  Backend& backend() const { return *backend_; }

  // All three return when the copy is done. The other end is on the device or the host.
  void Store(void* to, std::string_view bytes);
  void Load(const void* from, int64_t bytes, std::string& to);
  void Copy(void* to, const void* from, int64_t bytes);

 private:
  struct Kit {
    void* stream = nullptr;
    Buffer pinned;  // kChunkBytes, on first use
  };
  class Pool;

  char* Pinned();

  Device device_;
  Kit kit_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace lossd::wire
