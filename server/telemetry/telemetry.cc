#include "server/telemetry/telemetry.h"

#include <spdlog/spdlog.h>

#include <atomic>
#include <map>

#include "base/fail.h"
#include "base/mutex.h"
#include "server/telemetry/calls.h"
#include "server/telemetry/endpoint.h"
#include "server/telemetry/gauges.h"
#include "server/telemetry/process.h"
#include "server/telemetry/runs.h"

namespace lossd {
namespace {

RunTable::Time Now() { return std::chrono::steady_clock::now(); }

void Check(const TelemetryOptions& options) {
  if (!(options.slow_seconds >= 0)) {
    Refuse("--slow-seconds: got {}, want 0 or more", options.slow_seconds);
  }
  if (options.max_runs < 1) Refuse("--max-runs: got {}, want 1 or more", options.max_runs);
  if (!(options.run_idle_seconds > 0)) {
    Refuse("--run-idle-seconds: got {}, want a number above 0", options.run_idle_seconds);
  }
}

}  // namespace

struct Telemetry::Parts {
  explicit Parts(TelemetryOptions given)
      : options(std::move(given)), runs(options.max_runs, options.run_idle_seconds) {}

  void CollectAccess(Families& out) {
    out.Counter("lossd_refused_connections_total", "Times that a connection could not be accepted.",
                refused_connections);
    const MutexLock lock(mutex);
    for (const auto& [files, is_rejected] : rejected) {
      out.Gauge("lossd_credentials_rejected", "1 while changed files cannot be used.",
                is_rejected ? 1 : 0, {{"files", files}});
    }
  }

  const TelemetryOptions options;
  CallMetrics calls;
  RunTable runs;
  std::string address;
  std::atomic<int64_t> refused_connections = 0;
  Mutex mutex;
  std::map<std::string, bool> rejected ABSL_GUARDED_BY(mutex) = {{"certificates", false},
                                                                 {"tokens", false}};
};

Telemetry::Telemetry(TelemetryOptions options, std::function<v1::StatusResponse()> status)
    : parts_(std::make_unique<Parts>(std::move(options))) {
  Check(parts_->options);
  if (parts_->options.listen == "off") return;
  // What can throw comes last, so that a failed device leaves the other series in the scrape.
  const auto collect = [this, status = std::move(status)](Families& out) {
    parts_->calls.Collect(out);
    parts_->runs.Collect(out, Now());
    parts_->CollectAccess(out);
    CollectStatus(status(), out);
    CollectProcess(out);
  };
  try {
    endpoint_ = std::make_unique<Endpoint>(parts_->options.listen.value_or(kDefaultMetricsAddress),
                                           collect);
  } catch (const Error& error) {
    if (parts_->options.listen) throw;
    spdlog::warn("{}; going on without them, as --metrics-listen was not given", error.what());
    return;
  }
  parts_->address = endpoint_->address();
  spdlog::info("metrics on {}", parts_->address);
}

Telemetry::~Telemetry() = default;

void Telemetry::Record(const CallRecord& call) {
  parts_->calls.Record(call);
  LogCall(call, parts_->options.slow_seconds);
}

void Telemetry::Observe(const std::string& run, const v1::Training& training,
                        const Origin& origin) {
  parts_->runs.Observe(run, training, Now(), origin);
}

void Telemetry::ObserveBackward(const std::string& run, int64_t rows, const v1::Report& report) {
  parts_->runs.ObserveBackward(run, rows, report, Now());
}

void Telemetry::CountRefusedConnection() { ++parts_->refused_connections; }

void Telemetry::SetRejected(const std::string& files, bool rejected) {
  const MutexLock lock(parts_->mutex);
  parts_->rejected.at(files) = rejected;
}

std::vector<v1::RunSummary> Telemetry::Runs(std::optional<int64_t> tenant) {
  return parts_->runs.List(Now(), tenant);
}

const std::string& Telemetry::address() const { return parts_->address; }

}  // namespace lossd
