// A map from the numbers in a client's messages to the objects that they name.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"

namespace lossd {

// Ids start at 1, as 0 means "none" on the wire. Thread-safe.
template <class T>
class IdMap {
 public:
  using Item = std::shared_ptr<T>;

  uint64_t Add(Item item) {
    const MutexLock lock(mutex_);
    while (items_.contains(++last_)) {
    }
    items_[last_] = std::move(item);
    return last_;
  }
  // For ids that the client chooses. False if it is taken.
  bool Insert(uint64_t id, Item item) {
    const MutexLock lock(mutex_);
    return items_.emplace(id, std::move(item)).second;
  }
  // Find and Take return null for an unknown id. Take also removes the item.
  Item Find(uint64_t id) const {
    const MutexLock lock(mutex_);
    const auto found = items_.find(id);
    return found == items_.end() ? nullptr : found->second;
  }
  Item Take(uint64_t id) {
    const MutexLock lock(mutex_);
    auto node = items_.extract(id);
    return node ? std::move(node.mapped()) : nullptr;
  }
  std::vector<Item> List() const {
    const MutexLock lock(mutex_);
    std::vector<Item> items;
    items.reserve(items_.size());
    for (const auto& [id, item] : items_) items.push_back(item);
    return items;
  }
  int64_t size() const {
    const MutexLock lock(mutex_);
    return std::ssize(items_);
  }

 private:
  mutable Mutex mutex_;
  std::map<uint64_t, Item> items_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lossd
