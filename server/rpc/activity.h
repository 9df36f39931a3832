// What each tenant has computed, for GetStatus.
#pragma once

#include <map>
#include <set>

#include "base/mutex.h"
#include "lossd/v1/service.pb.h"
#include "server/store/tenant.h"

namespace lossd {

// Telemetry knows no tenants, so this remembers which runs each tenant may see. Owned by
// ServerState. Thread-safe.
class Activity {
 public:
  void AddForward(Tenant tenant, int64_t tokens);
  void AddRun(Tenant tenant, const std::string& run);

  // Fills in the tenant's counts, and those of `runs` that it has fed. kEveryone sees all.
  void Describe(Tenant tenant, const std::vector<v1::RunSummary>& runs, v1::StatusResponse& status);

 private:
  struct Totals {
    int64_t forwards = 0;
    int64_t tokens = 0;
    std::set<std::string> runs;
  };

  Mutex mutex_;
  std::map<Tenant, Totals> totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
