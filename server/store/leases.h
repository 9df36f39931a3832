// What the server holds for each connected client.
#pragma once

#include <atomic>
#include <map>

#include "base/mutex.h"
#include "server/store/head_cache.h"
#include "server/store/id_map.h"
#include "server/store/open_step.h"
#include "server/store/sums.h"
#include "wire/incoming.h"
#include "wire/outgoing.h"

namespace lossd {

// A call's tensors on their way, for Lane calls to carry. Exactly one of the two is set.
struct Transfer {
  std::shared_ptr<wire::Incoming> incoming;
  std::shared_ptr<wire::Outgoing> outgoing;
};

// Everything that belongs to one client. Its Lease stream and each of its calls in flight share
// ownership, so all of it is freed once the stream and the last call have ended. Thread-safe.
struct Lease {
  Lease(Tenant owner, Charge slot, HeadCache& heads)
      : tenant(owner), charge(std::move(slot)), cache(heads) {}
  ~Lease() { cache.ReleaseAll(this); }

  // Steps first: a Backward makes its sum before it takes its step.
  bool HoldsWork() const { return steps.size() > 0 || sums.size() > 0; }

  const Tenant tenant;
  const Charge charge;
  HeadCache& cache;
  IdMap<OpenStep> steps;
  IdMap<Sum> sums;
  IdMap<const Head> pins;  // the cached weights of its open PutHead streams
  IdMap<const wire::Region> regions;
  IdMap<Transfer> transfers;
};

// The open leases, by id. Owned by ServerState. Thread-safe.
class Leases {
 public:
  // The id is random, so one from before a restart is never taken for another's.
  std::string Open(std::shared_ptr<Lease> lease);
  void Close(const std::string& id);
  // Throws kNotFound if the lease is closed or is another tenant's.
  std::shared_ptr<Lease> Find(Tenant tenant, const std::string& id) const;
  // With kEveryone, all tenants'.
  std::vector<std::shared_ptr<Lease>> List(Tenant tenant) const;

  // A draining server takes new work only from a lease that holds a step or a sum, which that work
  // may be needed to finish. Other clients are refused with kUnavailable, and so go elsewhere.
  void BeginDrain() { draining_ = true; }
  bool draining() const { return draining_; }
  void RefuseIfDraining() const;
  // Find, for a call that begins something.
  std::shared_ptr<Lease> FindForNewWork(Tenant tenant, const std::string& id) const;

 private:
  std::atomic<bool> draining_ = false;
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<Lease>> leases_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
