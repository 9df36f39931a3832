// The server's limits. Each refusal names its flag, and comes before anything is allocated.
#pragma once

#include <atomic>
#include <set>

#include "base/mutex.h"
#include "server/rpc/capacity.h"
#include "server/store/named_heads.h"

namespace lossd {

struct Limits {
  int64_t tokens = int64_t{1} << 24;  // positions in a request, masked ones included
  int64_t hidden = 65'536;
  int64_t vocab = int64_t{1} << 22;
  int64_t request_bytes = 0;  // 0: half the device's memory
  int64_t tenant_bytes = 0;   // 0: three quarters of it
  int64_t shared_bytes = 0;   // of a tenant's regions. 0: tenant_bytes, but at most half the device
  int64_t heads = 64;         // named ones, of a tenant
  int64_t leases = 1024;      // of a tenant
  int64_t steps = 1024;       // open ones, of a lease
  int64_t queue = 256;        // a tenant's calls that are being received or wait for the device
  int64_t streams = 0;  // a tenant's open ones, idle or not. 0: enough for its leases and queue
};

// Counts what each tenant holds, and issues a Charge for each new amount that fits. A refusal that
// waiting can cure has Reason::kOverloaded. Owned by ServerState. Thread-safe.
class Admission {
 public:
  Admission(Limits limits, int64_t device_bytes, const Capacity& capacity);

  const Limits& limits() const { return limits_; }

  // These read only shapes, so they can run before the tensors have memory.
  void CheckHead(const std::string& name, const Tensor& weight) const;
  void CheckInputs(const TensorMap& inputs, const std::set<std::string>& heads) const;

  // For memory that is freed when its call or step ends, so that a refused call may wait for room.
  // `heads` are the bytes of the cached weights that the request needs at the same time.
  Charge Bytes(Tenant tenant, int64_t bytes, int64_t heads = 0);
  // For a named head or a sum. These stay, so no call waits for their room.
  Charge LastingBytes(Tenant tenant, int64_t bytes);
  // For a region. Its tensors count already, so it has a limit of its own: the transport must not
  // decide whether a request fits.
  Charge SharedBytes(Tenant tenant, int64_t bytes);
  // For a cached weight while it cannot be evicted. It counts once, however many steps read it.
  Charge Pinned(Tenant tenant, const Head& head);
  // The most that the tenant's calls and steps can have together.
  int64_t RoomBesideLasting(Tenant tenant);
  // One of the --max-queue calls, and one of the --max-leases clients.
  Charge Call(Tenant tenant);
  Charge Lease(Tenant tenant);
  // One of the --max-streams. Lanes have as many of their own, so that a call that has been
  // admitted can finish. Their refusal is not kOverloaded, as that call may already have had its
  // effect.
  Charge Stream(Tenant tenant, bool lane);

 private:
  using Count = std::shared_ptr<std::atomic<int64_t>>;
  struct Counts {
    Count bytes = std::make_shared<std::atomic<int64_t>>();
    Count lasting_bytes = std::make_shared<std::atomic<int64_t>>();  // part of `bytes`
    Count shared_bytes = std::make_shared<std::atomic<int64_t>>();
    Count calls = std::make_shared<std::atomic<int64_t>>();
    Count leases = std::make_shared<std::atomic<int64_t>>();
    Count streams = std::make_shared<std::atomic<int64_t>>();
    Count lanes = std::make_shared<std::atomic<int64_t>>();
  };

  // Null if it would pass the limit.
  Charge Take(Tenant tenant, Count Counts::*which, int64_t amount, int64_t limit);

  Limits limits_;
  const Capacity capacity_;
  Mutex mutex_;
  std::map<Tenant, Counts> counts_ ABSL_GUARDED_BY(mutex_);  // kEveryone's are the server's
  Mutex pins_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::map<std::pair<Tenant, std::string>, std::weak_ptr<void>> pins_ ABSL_GUARDED_BY(pins_mutex_);
};

}  // namespace lossd
