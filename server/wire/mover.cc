#include "server/wire/mover.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

namespace lossd::wire {

// Streams are never destroyed, as memory is freed on the one it was taken for.
class Mover::Pool {
 public:
  static Pool& Get() {
    static auto& pool = *new Pool;
    return pool;
  }

  Kit Take(Device device) {
    std::unique_lock lock(mutex_);
    std::vector<Kit>& idle = idle_[device];
    if (idle.empty()) {
      lock.unlock();
      return {CreateStream(device), nullptr};
    }
    Kit kit = std::move(idle.back());
    idle.pop_back();
    return kit;
  }

  void Return(Device device, Kit kit) {
    const std::lock_guard lock(mutex_);
    idle_[device].push_back(std::move(kit));
  }

 private:
  std::mutex mutex_;
  std::map<Device, std::vector<Kit>> idle_;  // guarded by mutex_
};

Mover::Mover(Device device)
    : device_(device),
      kit_(Pool::Get().Take(device)),
      backend_(OpenBackend({device, kit_.stream})) {}

Mover::~Mover() { Pool::Get().Return(device_, std::move(kit_)); }

char* Mover::Pinned() {
  if (!kit_.pinned) kit_.pinned = backend_->AllocatePinned(kChunkBytes);
  return static_cast<char*>(kit_.pinned->data());
}

void Mover::Store(void* to, std::string_view bytes) {
  if (device_.is_cpu()) return Copy(to, bytes.data(), std::ssize(bytes));
  for (size_t at = 0; at < bytes.size(); at += kChunkBytes) {
    const size_t size = bytes.copy(Pinned(), kChunkBytes, at);
    Copy(static_cast<char*>(to) + at, Pinned(), size);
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
    Copy(Pinned(), first + at, size);
    to.append(Pinned(), size);
  }
}

void Mover::Copy(void* to, const void* from, int64_t bytes) {
  backend_->Copy(to, from, bytes);
  backend_->Synchronize();
}

}  // namespace lossd::wire
