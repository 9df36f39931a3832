// One thread's copies between messages and a device.
#pragma once

#include <string>
#include <string_view>

#include "kernels/backend.h"

namespace lossd::wire {

inline constexpr int64_t kChunkBytes = 1 << 20;

// Borrows a stream of its own, so that it waits for nobody else's work.
class Mover {
 public:
  explicit Mover(Device device, Allocator* allocator = nullptr);
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;

  Backend& backend() const { return *backend_; }

  // All three return when the copy is done. The other end is on the device or the host.
  void Store(void* to, std::string_view bytes);
  void Load(const void* from, int64_t bytes, std::string& to);
  void Copy(void* to, const void* from, int64_t bytes);

 private:
  // kChunkBytes, for one copy: a lease's or a region's Mover lives for days.
  std::shared_ptr<Buffer> Pinned();

  Device device_;
  std::shared_ptr<void*> stream_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace lossd::wire
