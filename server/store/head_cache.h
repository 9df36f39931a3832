// Plain weights, found by their content.
#pragma once

#include <atomic>

#include "server/store/named_heads.h"

namespace lossd {

// A weight stays while it is pinned, which any copy of its HeadPtr does. Beyond that it stays while
// a holder counts it among the four it used last, and the byte limit allows. Thread-safe.
class HeadCache {
 public:
  using Holder = const void*;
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
  void LetGo(Tenant tenant, const std::string& id, Holder holder);
  void Forget(Holder holder);

  // The progress of another upload of this content. If there is none, `own` stands for the caller's
  // for as long as it lives.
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

  void Hold(Entry& entry, const HeadPtr& head, Holder holder);

  const int64_t limit_;
  mutable std::mutex mutex_;
  std::map<Key, Entry> entries_;                                // guarded by mutex_
  std::map<Key, std::weak_ptr<std::atomic<int64_t>>> uploads_;  // guarded by mutex_
  std::map<Tenant, Counts> counts_;                             // guarded by mutex_; no bytes
  uint64_t clock_ = 0;                                          // guarded by mutex_
};

}  // namespace lossd
