// The service's series and log lines, from its finished calls.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "server/telemetry/busy.h"
#include "server/telemetry/families.h"
#include "server/telemetry/telemetry.h"

namespace lossd {

// Thread-safe.
class CallMetrics {
 public:
  CallMetrics();
  void Record(const CallRecord& call);
  void Collect(Families& out) const { out.Append(registry_.Collect()); }

 private:
  using Counters = prometheus::Family<prometheus::Counter>;
  using Histograms = prometheus::Family<prometheus::Histogram>;

  Counters& AddCounters(const std::string& name, const std::string& help);
  Histograms& AddHistograms(const std::string& name, const std::string& help);

  prometheus::Registry registry_;
  Counters& requests_;
  Counters& tokens_;
  Counters& skipped_rows_;
  Counters& bytes_;
  prometheus::Counter& flops_;
  prometheus::Counter& busy_;
  Histograms& durations_;
  Histograms& stages_;
  BusyTime busy_time_;
};

// A warning for a call that failed or was slow, and a debug line for any other.
void LogCall(const CallRecord& call, double slow_seconds);

}  // namespace lossd
