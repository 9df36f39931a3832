// Finds the clients that wait for room which only they themselves could free.
#pragma once

#include <chrono>
#include <set>

#include "server/rpc/admission.h"
#include "server/store/leases.h"

namespace lossd {

// A call that finds --max-tenant-size full is refused as overloaded, and its client sends it again.
// That cannot help if the room is taken by the open steps and pinned weights of clients that are
// all waiting so. Another thread of theirs may yet run a Backward, and a release may be on its way,
// so only what has stayed through five seconds of waiting counts. Owned by ServerState.
// Thread-safe.
class Deadlocks {
 public:
  Deadlocks(Admission& admission, const Leases& leases) : admission_(admission), leases_(leases) {}

  // What a call needs at one time.
  struct Need {
    int64_t bytes = 0;
    std::set<HeadPtr> cached = {};
  };

  // Returns what `charge` does, which asks Admission for `need`. If that is refused as overloaded
  // and waiting cannot help, the refusal is made final. `lease` is null for Compute.
  template <class Take>
  auto Guard(const Lease* lease, const Need& need, const Take& charge) {
    try {
      return charge();
    } catch (const Error& error) {
      if (error.overloaded() && lease != nullptr) RefuseIfStuck(*lease, need);
      throw;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Waiter {
    Clock::time_point last_refused;
    // When each step or weight was first seen. Weak pointers tell a new one from an old one that
    // had the same address.
    std::map<std::weak_ptr<const void>, Clock::time_point, std::owner_less<>> held_since;
  };

  void RefuseIfStuck(const Lease& lease, const Need& need);

  Admission& admission_;
  const Leases& leases_;
  Mutex mutex_;
  std::map<const Lease*, Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
