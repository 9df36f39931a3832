// What a server tells its operators: Prometheus metrics and a log of calls. docs/metrics.md lists
// the series.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lossd/error.h"
#include "lossd/v1/service.pb.h"
#include "lossd/v1/telemetry.pb.h"
#include "server/telemetry/origin.h"

namespace lossd {

class Endpoint;

inline constexpr const char* kDefaultMetricsAddress = "127.0.0.1:9464";

// One finished call.
struct CallRecord {
  // These three become labels, so they must come from the server's own words.
  std::string method = {};     // "Forward"
  std::string loss = {};       // its field in v1::Loss, or empty if the call has none
  std::string transport = {};  // "grpc", "shm" or "cuda_ipc"; empty counts as "grpc"

  // These may hold anything that a client sent.
  std::string run = {};
  std::string request_id = {};
  std::string peer = {};
  std::optional<Code> code = {};  // unset on success
  std::string error = {};

  double seconds = 0;
  double receive_seconds = 0;
  double queue_seconds = 0;
  double compute_seconds = 0;
  double send_seconds = 0;

  int64_t received_bytes = 0;
  int64_t sent_bytes = 0;
  int64_t tokens = 0;        // live ones; 0 in a Backward, so that each counts once
  int64_t skipped_rows = 0;  // masked in a Forward, without a gradient in a Backward
  double flops = 0;
};

struct TelemetryOptions {
  // HOST:PORT, where port 0 picks a free one, or "off". If unset, kDefaultMetricsAddress is tried,
  // and finding it taken is only a warning.
  std::optional<std::string> listen = {};
  double slow_seconds = 10;  // a longer call is logged
  int max_runs = 64;
  double run_idle_seconds = 3600;  // then a run's series are dropped
};

// Holds the metrics of calls and runs, and the HTTP endpoint that serves them. Owned by
// ServerState. Thread-safe.
class Telemetry {
 public:
  // Starts serving /metrics, or throws. Each scrape calls `status` on another thread, from now
  // until the destructor returns; it may call Runs.
  Telemetry(TelemetryOptions options, std::function<v1::StatusResponse()> status);
  ~Telemetry();

  // Counts a call, and logs it if it failed or was slow. Not for streams that stay open by design.
  void Record(const CallRecord& call);

  // Adds a step to a run, where the empty name stands for "default". Refuses impossible values,
  // and then changes nothing. What Loss::Observe returns is never refused. Logs a bad step.
  void Observe(const std::string& run, const v1::Training& training, const Origin& origin);
  // `rows` were scored in the step's Forward.
  void ObserveBackward(const std::string& run, int64_t rows, const v1::Report& report);

  void CountRefusedConnection();
  // Says whether the files of "tokens" or of "certificates" hold something that cannot be used.
  void SetRejected(const std::string& files, bool rejected);

  // By name. With a tenant, leaves out the bad steps of the others.
  std::vector<v1::RunSummary> Runs(std::optional<int64_t> tenant);

  // With the port that was picked; empty if metrics are not served.
  const std::string& address() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
  std::unique_ptr<Endpoint> endpoint_;  // last, so that scrapes end first
};

}  // namespace lossd
