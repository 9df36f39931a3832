#include "wire/mover.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "kernels/arrays.h"

namespace lossd::wire {

namespace {

// An idle T of the device, or else a new one, which is idle again once the result is dropped. None
// is ever destroyed: memory is freed on the stream that it was taken for, and unpinning stalls a
// GPU.
template <class T, class Make>
std::shared_ptr<T> Borrow(Device device, Make make) {
  static auto& mutex = *new std::mutex;
  static auto& idle = *new std::map<Device, std::vector<T*>>;
  const auto give_back = [device](T* item) {
    const std::lock_guard lock(mutex);
    idle[device].push_back(item);
  };
  std::unique_lock lock(mutex);
  T* item = idle[device].empty() ? nullptr : idle[device].back();
  if (item != nullptr) idle[device].pop_back();
  lock.unlock();
  return {item != nullptr ? item : new T(make()), give_back};
}

}  // namespace

Mover::Mover(Device device, Allocator* allocator)
    : device_(device),
      stream_(Borrow<void*>(device, [&] { return CreateStream(device); })),
      backend_(OpenBackend({device, *stream_, allocator})) {}

std::shared_ptr<Buffer> Mover::Pinned() {
  return Borrow<Buffer>(device_, [&] { return backend_->AllocatePinned(kChunkBytes); });
}

void Mover::Store(const Tensor& to, int64_t offset, std::string_view bytes) {
  if (device_.is_cpu()) return StoreBytes(*backend_, to, offset, bytes.data(), std::ssize(bytes));
  for (size_t at = 0; at < bytes.size(); at += kChunkBytes) {
    const auto pinned = Pinned();
    char* staged = static_cast<char*>((*pinned)->data());
    StoreBytes(*backend_, to, offset + at, staged, bytes.copy(staged, kChunkBytes, at));
  }
}

void Mover::Load(const Tensor& from, int64_t offset, int64_t bytes, std::string& to) {
  to.clear();
  if (device_.is_cpu() && !from.slice) {
    to.append(static_cast<const char*>(from.data) + offset, bytes);
    return;
  }
  for (int64_t at = 0; at < bytes; at += kChunkBytes) {
    const int64_t size = std::min(kChunkBytes, bytes - at);
    const auto pinned = Pinned();
    char* staged = static_cast<char*>((*pinned)->data());
    LoadBytes(*backend_, from, offset + at, staged, size);
    to.append(staged, size);
  }
}

}  // namespace lossd::wire
