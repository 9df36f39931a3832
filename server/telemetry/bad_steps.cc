#include "server/telemetry/bad_steps.h"

#include <fmt/format.h>

#include <utility>

#include "engine/losses/options.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

constexpr size_t kLongestText = 64;

void Log(const std::string& run, const v1::BadStep& step, int64_t suppressed) {
  LogFields fields = {{"request_id", step.request_id()}, {"run", run}};
  const auto add_known = [&](const char* key, int64_t value) {
    if (value >= 0) fields.emplace_back(key, value);
  };
  add_known("rank", step.rank());
  fields.emplace_back("step", step.step());
  fields.emplace_back("cause", Spelling(v1::BadStep::Cause_Name(step.cause())));
  fields.emplace_back("quantity", step.quantity());
  // As text, because JSON has no NaN.
  fields.emplace_back("value", fmt::format("{:.6g}", step.value()));
  add_known("sequence", step.sequence());
  add_known("position", step.position());
  add_known("token_id", step.token_id());
  if (suppressed > 0) fields.emplace_back("suppressed", suppressed);
  LogWithFields(spdlog::level::warn, "bad step", fields);
}

}  // namespace

void BadSteps::Add(const std::string& run, int64_t steps, v1::BadStep step, const Origin& origin,
                   Time now) {
  step.set_quantity(Printable(step.quantity(), kLongestText));
  step.set_rank(origin.rank.value_or(-1));
  step.set_request_id(Printable(origin.request_id, kLongestText));
  step.set_step(steps);
  RateLimit& limit = limits_[step.cause()];
  if (limit.logged && now - *limit.logged < kQuietTime) {
    ++limit.suppressed;
  } else {
    limit.logged = now;
    Log(run, step, std::exchange(limit.suppressed, 0));
  }
  latest_.push_back({step, origin.tenant, now});
  if (latest_.size() > kKept) latest_.pop_front();
}

void BadSteps::List(std::optional<int64_t> tenant, Time now, v1::RunSummary& summary) const {
  for (const Entry& entry : latest_) {
    if (tenant && *tenant != entry.tenant) continue;
    v1::BadStep& step = *summary.add_bad_steps() = entry.step;
    step.set_age_seconds(std::max(std::chrono::duration<double>(now - entry.time).count(), 0.0));
  }
}

}  // namespace lossd
