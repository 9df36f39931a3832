#include "server/store/leases.h"

#include "base/fail.h"

namespace lossd {

std::string Leases::Open(std::shared_ptr<Lease> lease) {
  std::string id = wire::RandomText(32);
  const MutexLock lock(mutex_);
  leases_[id] = std::move(lease);
  return id;
}

void Leases::Close(const std::string& id) {
  std::shared_ptr<Lease> closed;  // Freeing may be slow, so it happens after the lock is released.
  const MutexLock lock(mutex_);
  if (auto node = leases_.extract(id)) closed = std::move(node.mapped());
}

std::shared_ptr<Lease> Leases::Find(Tenant tenant, const std::string& id) const {
  const MutexLock lock(mutex_);
  const auto found = leases_.find(id);
  if (found == leases_.end() || found->second->tenant != tenant) {
    Fail(Code::kNotFound, Reason::kLeaseNotFound, "lease: got '{}', want an open one", id);
  }
  return found->second;
}

void Leases::RefuseIfDraining() const {
  if (draining_) Fail(Code::kUnavailable, "draining: the server is shutting down");
}

std::shared_ptr<Lease> Leases::FindForNewWork(Tenant tenant, const std::string& id) const {
  std::shared_ptr<Lease> lease = Find(tenant, id);
  if (!lease->HoldsWork()) RefuseIfDraining();
  return lease;
}

std::vector<std::shared_ptr<Lease>> Leases::List(Tenant tenant) const {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Lease>> leases;
  for (const auto& [id, lease] : leases_) {
    if (tenant == kEveryone || tenant == lease->tenant) leases.push_back(lease);
  }
  return leases;
}

}  // namespace lossd
