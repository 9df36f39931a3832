#include "server/store/named_heads.h"

#include <algorithm>

#include "base/fail.h"
#include "wire/heads.h"

namespace lossd {
namespace {

[[noreturn]] void NoSuchHead(const std::string& name) {
  Fail(Code::kNotFound, Reason::kNamedHeadNotFound,
       "named_head: got '{}', want one that the server holds; it may have been dropped, or lost in "
       "a restart",
       name);
}

}  // namespace

Head MakeNamedHead(Tensor weight, NamedHead named, Backend& backend) {
  CheckNamedHead(weight, named);
  named.id = NamedHeadId(backend, weight, named);
  Head head{.id = named.id, .weight = std::move(weight)};
  head.weight.head = std::make_shared<NamedHead>(std::move(named));
  return head;
}

void NamedHeads::RefuseReadOnly(const std::string& name) const {
  if (!heads_.contains({kEveryone, name})) return;
  Fail(Code::kPermissionDenied, "name: got '{}', which was loaded at start-up and is read-only",
       name);
}

void NamedHeads::CheckRoom(Tenant tenant, const std::string& name) const {
  const MutexLock lock(mutex_);
  CheckRoomLocked(tenant, name);
}

void NamedHeads::CheckRoomLocked(Tenant tenant, const std::string& name) const {
  RefuseReadOnly(name);
  const auto own = std::count_if(heads_.begin(), heads_.end(),
                                 [&](const auto& entry) { return entry.first.first == tenant; });
  if (tenant != kEveryone && own >= most_ && !heads_.contains({tenant, name})) {
    Fail(Code::kResourceExhausted, "--max-heads: the limit of {} named heads is reached", most_);
  }
}

HeadPtr NamedHeads::Put(Tenant tenant, Head head) {
  const MutexLock lock(mutex_);
  CheckRoomLocked(tenant, head.weight.head->name);
  HeadPtr& slot = heads_[{tenant, head.weight.head->name}];
  head.version = slot ? slot->version + 1 : 1;
  return slot = std::make_shared<Head>(std::move(head));
}

HeadPtr NamedHeads::Find(Tenant tenant, const std::string& name) const {
  const MutexLock lock(mutex_);
  for (const Tenant owner : {tenant, kEveryone}) {
    if (const auto found = heads_.find({owner, name}); found != heads_.end()) return found->second;
  }
  NoSuchHead(name);
}

void NamedHeads::Drop(Tenant tenant, const std::string& name) {
  const MutexLock lock(mutex_);
  RefuseReadOnly(name);
  if (heads_.erase({tenant, name}) == 0) NoSuchHead(name);
}

void NamedHeads::DropAll(Tenant tenant) {
  const MutexLock lock(mutex_);
  std::erase_if(heads_, [&](const auto& entry) { return entry.first.first == tenant; });
}

std::vector<HeadPtr> NamedHeads::List(Tenant tenant) const {
  const MutexLock lock(mutex_);
  std::vector<HeadPtr> heads;
  for (const auto& [key, head] : heads_) {
    if (tenant == kEveryone || key.first == tenant || key.first == kEveryone) heads.push_back(head);
  }
  return heads;
}

}  // namespace lossd
