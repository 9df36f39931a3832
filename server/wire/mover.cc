#include "server/wire/mover.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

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

void Mover::Store(void* to, std::string_view bytes) {
  if (device_.is_cpu()) return Copy(to, bytes.data(), std::ssize(bytes));
  for (size_t at = 0; at < bytes.size(); at += kChunkBytes) {
    const auto pinned = Pinned();
    char* staged = static_cast<char*>((*pinned)->data());
    Copy(static_cast<char*>(to) + at, staged, bytes.copy(staged, kChunkBytes, at));
  }
}

void Mover::Load(const void* from, int64_t bytes, std::string& to) {
  const auto* first = static_cast<const char*>(from);
  to.clear();
  if (device_.is_cpu()) {
    to.append(first, bytes);
    return;
  }
  for (int64_t at = 0; at < bytes; at += kChunkBytes) {
    const int64_t size = std::min(kChunkBytes, bytes - at);
    const auto pinned = Pinned();
    char* staged = static_cast<char*>((*pinned)->data());
    Copy(staged, first + at, size);
    to.append(staged, size);
  }
}

void Mover::Copy(void* to, const void* from, int64_t bytes) {
  backend_->Copy(to, from, bytes);
  backend_->Synchronize();
}

}  // namespace lossd::wire
