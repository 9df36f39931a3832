#include "wire/copier.h"

#include <algorithm>
#include <map>
#include <vector>

#include "base/mutex.h"
#include "kernels/arrays.h"

namespace lossd::wire {

namespace {

// Lends out streams or pinned buffers, by device. Neither the pool nor its items are ever
// destroyed: memory is freed on the stream for which it was allocated, and unpinning stalls a GPU.
// Thread-safe.
template <class T>
class IdlePool {
 public:
  static IdlePool& Get() {
    static auto& pool = *new IdlePool;
    return pool;
  }

  // An idle item, or else a new one from `make`. It is idle again once the result is dropped.
  template <class Make>
  std::shared_ptr<T> Borrow(Device device, Make make) {
    T* item = TakeIdle(device);
    return {item != nullptr ? item : new T(make()), [this, device](T* used) {
              const MutexLock lock(mutex_);
              idle_[device].push_back(used);
            }};
  }

 private:
  T* TakeIdle(Device device) {
    const MutexLock lock(mutex_);
    std::vector<T*>& idle = idle_[device];
    if (idle.empty()) return nullptr;
    T* item = idle.back();
    idle.pop_back();
    return item;
  }

  Mutex mutex_;
  std::map<Device, std::vector<T*>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

Copier::Copier(Device device, Allocator* allocator)
    : device_(device),
      stream_(IdlePool<void*>::Get().Borrow(device, [&] { return CreateStream(device); })),
      backend_(OpenBackend({device, *stream_, allocator})) {}

std::shared_ptr<Buffer> Copier::Pinned() {
  return IdlePool<Buffer>::Get().Borrow(device_,
                                        [&] { return backend_->AllocatePinned(kChunkBytes); });
}

void Copier::Store(const Tensor& to, int64_t offset, std::string_view bytes) {
  if (device_.is_cpu()) return StoreBytes(*backend_, to, offset, bytes.data(), std::ssize(bytes));
  for (size_t at = 0; at < bytes.size(); at += kChunkBytes) {
    const auto pinned = Pinned();
    char* staged = static_cast<char*>((*pinned)->data());
    StoreBytes(*backend_, to, offset + at, staged, bytes.copy(staged, kChunkBytes, at));
  }
}

void Copier::Load(const Tensor& from, int64_t offset, int64_t bytes, std::string& to) {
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
