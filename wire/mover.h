// One thread's copies between messages and a device.
#pragma once

#include <string>
#include <string_view>

#include "kernels/backend.h"
#include "lossd/tensor.h"

namespace lossd::wire {

inline constexpr int64_t kChunkBytes = 1 << 20;

// Borrows a stream of its own, so that it waits for nobody else's work.
class Mover {
 public:
  explicit Mover(Device device, Allocator* allocator = nullptr);
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;

  Backend& backend() const { return *backend_; }

  // Both return when the copy is done. Offsets count the tensor's bytes.
  void Store(const Tensor& to, int64_t offset, std::string_view bytes);
  void Load(const Tensor& from, int64_t offset, int64_t bytes, std::string& to);

 private:
  // kChunkBytes, for one copy: a lease's or a region's Mover lives for days.
  std::shared_ptr<Buffer> Pinned();

  Device device_;
  std::shared_ptr<void*> stream_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace lossd::wire
