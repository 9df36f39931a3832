#include "server/rpc/activity.h"

#include "server/telemetry/runs.h"

namespace lossd {
namespace {

constexpr size_t kMostRunNames = 1024;

}  // namespace

void Activity::AddForward(Tenant tenant, int64_t tokens) {
  const MutexLock lock(mutex_);
  ++totals_[tenant].forwards;
  totals_[tenant].tokens += tokens;
}

void Activity::AddRun(Tenant tenant, const std::string& run) {
  const MutexLock lock(mutex_);
  std::set<std::string>& runs = totals_[tenant].runs;
  if (runs.size() >= kMostRunNames) runs.clear();  // Live runs return with their next step.
  runs.insert(RunLabel(run));
}

void Activity::Describe(Tenant tenant, const std::vector<v1::RunSummary>& runs,
                        v1::StatusResponse& status) {
  const MutexLock lock(mutex_);
  for (const auto& [owner, totals] : totals_) {
    if (tenant != kEveryone && tenant != owner) continue;
    status.set_forwards(status.forwards() + totals.forwards);
    status.set_tokens(status.tokens() + totals.tokens);
  }
  for (const v1::RunSummary& run : runs) {
    if (tenant == kEveryone || totals_[tenant].runs.contains(run.name())) *status.add_runs() = run;
  }
}

}  // namespace lossd
