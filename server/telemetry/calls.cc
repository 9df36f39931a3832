#include "server/telemetry/calls.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <cmath>

#include "server/telemetry/codes.h"
#include "server/telemetry/logging.h"
#include "server/telemetry/runs.h"

namespace lossd {
namespace {

const std::vector<double>& SecondsBounds() {
  static const std::vector<double> bounds = {1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3,
                                             0.01, 0.025,  0.05, 0.1,  0.25,   0.5,
                                             1,    2.5,    5,    10,   30,     120};
  return bounds;
}

std::array<std::pair<const char*, double>, 4> StagesOf(const CallRecord& call) {
  return {{{"receive", call.receive_seconds},
           {"queue", call.queue_seconds},
           {"compute", call.compute_seconds},
           {"send", call.send_seconds}}};
}

// A refusal may quote an element, as in "ids[0, 3]: got 50001, want ...". The client is told the
// value, but a log must hold no training data.
std::string WithoutElements(std::string error) {
  constexpr std::string_view kGot = ": got ";
  const size_t got = error.find(kGot);
  if (got == std::string::npos) return error;
  const std::string_view field(error.data(), got);
  const bool element =
      field.ends_with(".values") || (field.ends_with("]") && !field.ends_with("']") &&
                                     field.find(".shape[") == std::string::npos);
  const size_t begin = got + kGot.size();
  const size_t length = error.find_first_of(", ", begin) - begin;
  const bool alone = begin + length >= error.size() || error[begin + length] == ',';
  return element && alone ? error.replace(begin, length, "<hidden>") : error;
}

double Microseconds(double seconds) { return std::round(seconds * 1e6) / 1e6; }

}  // namespace

CallMetrics::CallMetrics()
    : requests_(AddCounters("lossd_requests_total", "Finished calls, by gRPC status.")),
      tokens_(AddCounters("lossd_tokens_total", "Live tokens that were scored.")),
      skipped_rows_(AddCounters("lossd_skipped_rows_total",
                                "Rows left out: masked in Forward, with no gradient in Backward.")),
      bytes_(AddCounters("lossd_transport_bytes_total", "Bytes of tensors that were moved.")),
      flops_(AddCounters("lossd_flops_total", "Floating-point operations in products.").Add({})),
      busy_(
          AddCounters("lossd_busy_seconds_total", "Time that the device spent on calls.").Add({})),
      durations_(AddHistograms("lossd_request_duration_seconds", "Time of a successful call.")),
      stages_(AddHistograms("lossd_stage_duration_seconds",
                            "Time of one stage of a successful call that computed a loss.")) {}

CallMetrics::Counters& CallMetrics::AddCounters(const std::string& name, const std::string& help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry_);
}

CallMetrics::Histograms& CallMetrics::AddHistograms(const std::string& name,
                                                    const std::string& help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry_);
}

void CallMetrics::Record(const CallRecord& call) {
  const std::string loss = call.loss.empty() ? "none" : call.loss;
  const std::string transport = call.transport.empty() ? "grpc" : call.transport;
  requests_.Add({{"method", call.method}, {"loss", loss}, {"code", StatusName(call.code)}})
      .Increment();
  for (const auto& [direction, bytes] :
       {std::pair{"received", call.received_bytes}, {"sent", call.sent_bytes}}) {
    if (bytes > 0)
      bytes_.Add({{"transport", transport}, {"direction", direction}}).Increment(bytes);
  }
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  const double computed = now.count() - call.send_seconds;
  busy_.Increment(busy_time_.Add(computed - call.compute_seconds, computed));
  if (call.code) return;
  durations_.Add({{"method", call.method}, {"loss", loss}}, SecondsBounds()).Observe(call.seconds);
  if (call.loss.empty()) return;
  for (const auto& [stage, seconds] : StagesOf(call)) {
    stages_.Add({{"method", call.method}, {"stage", stage}}, SecondsBounds()).Observe(seconds);
  }
  tokens_.Add({{"loss", loss}}).Increment(call.tokens);
  skipped_rows_.Add({{"method", call.method}, {"loss", loss}}).Increment(call.skipped_rows);
  flops_.Increment(call.flops);
}

void LogCall(const CallRecord& call, double slow_seconds) {
  const bool slow = call.seconds > slow_seconds;
  const auto level = call.code || slow ? spdlog::level::warn : spdlog::level::debug;
  if (!spdlog::should_log(level)) return;
  LogFields fields = {{"request_id", Printable(call.request_id, 64)},
                      {"run", RunLabel(call.run)},
                      {"code", StatusName(call.code)}};
  if (call.code) fields.emplace_back("error", WithoutElements(Printable(call.error)));
  if (!call.loss.empty()) fields.emplace_back("loss", call.loss);
  fields.emplace_back("peer", Printable(call.peer, 128));
  if (!call.transport.empty()) fields.emplace_back("transport", call.transport);
  if (call.tokens > 0) fields.emplace_back("tokens", call.tokens);
  fields.emplace_back("seconds", Microseconds(call.seconds));
  for (const auto& [stage, seconds] : StagesOf(call)) {
    if (seconds > 0) fields.emplace_back(stage, Microseconds(seconds));
  }
  const char* outcome = call.code ? " failed" : slow ? " was slow" : " done";
  LogWithFields(level, call.method + outcome, fields);
}

}  // namespace lossd
