#include "server/store/head_cache.h"

#include <utility>

namespace lossd {
namespace {

// Enough for a policy, a reference and a teacher.
constexpr size_t kHeadsPerHolder = 4;

}  // namespace

void HeadCache::Entry::Drop(Holder holder) {
  holders.erase(holder);
  if (holders.empty()) held = nullptr;
}

void HeadCache::Hold(Entry& entry, const HeadPtr& head, Holder holder) {
  if (holder == nullptr) return;
  entry.held = head;
  entry.holders[holder] = entry.used = ++clock_;
  std::map<uint64_t, Entry*> own;
  for (auto& [key, other] : entries_) {
    if (other.holders.contains(holder)) own[other.holders.at(holder)] = &other;
  }
  if (own.size() > kHeadsPerHolder) own.begin()->second->Drop(holder);
}

HeadPtr HeadCache::Use(Tenant tenant, const std::string& id, Holder holder) {
  HeadPtr head = Find(tenant, id, holder);
  const MutexLock lock(mutex_);
  if (head && !std::exchange(entries_.at({tenant, id}).fresh, false)) ++counts_[tenant].hits;
  return head;
}

HeadPtr HeadCache::Add(Tenant tenant, const std::string& id, Tensor weight, Holder holder) {
  const MutexLock lock(mutex_);
  const auto version = static_cast<uint64_t>(++counts_[tenant].misses);
  Entry& entry = entries_[{tenant, id}];
  HeadPtr head = entry.head.lock();
  if (!head) {
    entry.bytes = weight.bytes();
    entry.head = head = std::make_shared<Head>(Head{id, version, std::move(weight)});
  }
  entry.fresh = true;
  Hold(entry, head, holder);
  return head;
}

HeadPtr HeadCache::Find(Tenant tenant, const std::string& id, Holder holder) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find({tenant, id});
  HeadPtr head = found == entries_.end() ? nullptr : found->second.head.lock();
  if (head) Hold(found->second, head, holder);
  return head;
}

void HeadCache::Release(Tenant tenant, const std::string& id, Holder holder) {
  const MutexLock lock(mutex_);
  if (const auto found = entries_.find({tenant, id}); found != entries_.end()) {
    found->second.Drop(holder);
  }
}

void HeadCache::ReleaseAll(Holder holder) {
  const MutexLock lock(mutex_);
  for (auto& [key, entry] : entries_) entry.Drop(holder);
}

std::optional<int64_t> HeadCache::Claim(Tenant tenant, const std::string& id, const Progress& own) {
  const MutexLock lock(mutex_);
  std::erase_if(uploads_, [](const auto& upload) { return upload.second.expired(); });
  auto& upload = uploads_[{tenant, id}];
  if (const Progress other = upload.lock()) return *other;
  upload = own;
  return std::nullopt;
}

void HeadCache::MakeRoom(int64_t bytes) {
  const MutexLock lock(mutex_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.head.expired(); });
  std::map<uint64_t, Key> unpinned;
  for (const auto& [key, entry] : entries_) {
    bytes += entry.bytes;
    if (entry.held.use_count() == 1) unpinned[entry.used] = key;
  }
  for (const auto& [used, key] : unpinned) {
    if (bytes <= limit_) break;
    bytes -= entries_.extract(key).mapped().bytes;
    ++counts_[key.first].evictions;
  }
}

std::vector<HeadPtr> HeadCache::List(Tenant tenant) const {
  const MutexLock lock(mutex_);
  std::vector<HeadPtr> heads;
  for (const auto& [key, entry] : entries_) {
    HeadPtr head = entry.head.lock();
    if (head && (tenant == kEveryone || tenant == key.first)) heads.push_back(std::move(head));
  }
  return heads;
}

HeadCache::Counts HeadCache::CountsOf(Tenant tenant) const {
  Counts total;
  for (const HeadPtr& head : List(tenant)) total.bytes += head->weight.bytes();
  const MutexLock lock(mutex_);
  for (const auto& [owner, counts] : counts_) {
    if (tenant != kEveryone && tenant != owner) continue;
    total.hits += counts.hits;
    total.misses += counts.misses;
    total.evictions += counts.evictions;
  }
  return total;
}

}  // namespace lossd
