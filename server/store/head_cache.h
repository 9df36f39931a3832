// The cache of unnamed weights, found by the hash of their content.
#pragma once

#include <atomic>

#include "base/mutex.h"
#include "server/store/named_heads.h"

namespace lossd {

// Saves a client from sending a weight that has not changed. A cached weight is in one of these
// states:
//   pinned  a call or an open step has a HeadPtr to it, and it cannot be evicted
//   held    it is among the four that some holder used last; MakeRoom may evict it
//   gone    neither, so its memory is freed at once
// Owned by ServerState. Thread-safe.
class HeadCache {
 public:
  using Holder = const void*;  // a Lease
  // The bytes of an upload that have arrived.
  using Progress = std::shared_ptr<std::atomic<int64_t>>;

  struct Counts {
    int64_t bytes = 0;
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t evictions = 0;
  };

  explicit HeadCache(int64_t byte_limit) : limit_(byte_limit) {}

  // Null if it is not here. The holder may be null.
  HeadPtr Find(Tenant tenant, const std::string& id, Holder holder);
  // As Find, for a step, which counts as a hit unless the weight was just uploaded for it.
  HeadPtr Use(Tenant tenant, const std::string& id, Holder holder);
  // `weight` must be complete and own its memory. If the content is already here, returns that.
  HeadPtr Add(Tenant tenant, const std::string& id, Tensor weight, Holder holder);
  void Release(Tenant tenant, const std::string& id, Holder holder);
  void ReleaseAll(Holder holder);

  // If another call is uploading this content, returns how many bytes have arrived. Otherwise
  // registers the caller as its uploader, for as long as `own` lives.
  std::optional<int64_t> Claim(Tenant tenant, const std::string& id, const Progress& own);

  // Evicts what is not pinned, oldest first, until `bytes` more are within the limit.
  void MakeRoom(int64_t bytes);

  // With kEveryone, all tenants'.
  std::vector<HeadPtr> List(Tenant tenant) const;
  Counts CountsOf(Tenant tenant) const;

 private:
  using Key = std::pair<Tenant, std::string>;
  struct Entry {
    std::weak_ptr<const Head> head;
    HeadPtr held;                        // while there are holders
    std::map<Holder, uint64_t> holders;  // with the time of their last use
    uint64_t used = 0;
    int64_t bytes = 0;
    bool fresh = false;  // no step has used it yet

    void Drop(Holder holder);
  };

  void Hold(Entry& entry, const HeadPtr& head, Holder holder) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  mutable Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, std::weak_ptr<std::atomic<int64_t>>> uploads_ ABSL_GUARDED_BY(mutex_);
  std::map<Tenant, Counts> counts_ ABSL_GUARDED_BY(mutex_);  // `bytes` is unused
  uint64_t clock_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lossd
