// One thread's copies between messages and a device.
#pragma once

#include <string>
#include <string_view>

#include "kernels/backend.h"
#include "lossd/tensor.h"

namespace lossd::wire {

inline constexpr int64_t kChunkBytes = 1 << 20;

// Copies chunks to and from a device through pinned memory. It borrows a device stream of its own,
// so that it waits for nobody else's work. Each call or lane has one, for its thread alone.
class Copier {
 public:
  explicit Copier(Device device, Allocator* allocator = nullptr);
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  Backend& backend() const { return *backend_; }

  // Both return when the copy is done. Offsets count the tensor's bytes.
  void Store(const Tensor& to, int64_t offset, std::string_view bytes);
  void Load(const Tensor& from, int64_t offset, int64_t bytes, std::string& to);

 private:
  // Borrows kChunkBytes for one copy. They are not kept, as the Copier of a Lease or Share call is
  // idle for days.
  std::shared_ptr<Buffer> Pinned();

  Device device_;
  std::shared_ptr<void*> stream_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace lossd::wire
