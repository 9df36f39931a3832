#include "server/telemetry/runs.h"

#include <spdlog/spdlog.h>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

using v1::Means;

constexpr size_t kLongestName = 96;
// Far beyond any step, and far below what could overflow a run's totals.
constexpr int64_t kMostTokens = int64_t{1} << 40;
// A share that was summed in fp32 may come out a little above 1.
constexpr double kRounding = 1e-3;

struct Quantity {
  int field;
  bool share;  // in [0, 1]; the others may have either sign
  const char* meaning;

  const google::protobuf::FieldDescriptor* descriptor() const {
    return Means::descriptor()->FindFieldByNumber(field);
  }
  std::optional<double> In(const Means& means) const {
    if (!Means::GetReflection()->HasField(means, descriptor())) return std::nullopt;
    return Means::GetReflection()->GetDouble(means, descriptor());
  }
};

constexpr std::array<Quantity, 10> kQuantities = {{
    {Means::kLossFieldNumber, false, "loss"},
    {Means::kKlFieldNumber, false, "KL divergence to the reference model, in nats a token"},
    {Means::kEntropyFieldNumber, false, "entropy, in nats a token"},
    {Means::kClipRatioFieldNumber, true, "share of tokens that were clipped"},
    {Means::kClipRatioLowFieldNumber, true, "share of tokens that were clipped from below"},
    {Means::kClipRatioHighFieldNumber, true, "share of tokens that were clipped from above"},
    {Means::kMarginFieldNumber, false, "chosen reward less the rejected one"},
    {Means::kAccuracyFieldNumber, true, "share of pairs or tokens that the model got right"},
    {Means::kSamplerMismatchFieldNumber, false, "gap between trainer and sampler, in nats a token"},
    {Means::kNoGradientShareFieldNumber, true, "share of scored rows without a gradient"},
}};

double Seconds(RunTable::Time::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

void CheckCount(const char* name, int64_t count, int64_t least = 0) {
  if (count < least || count > kMostTokens) {
    Refuse("{}: got {}, want a count from {} to 2^40", name, count, least);
  }
}

void Check(const v1::Training& training) {
  CheckCount("tokens", training.tokens());
  if (training.has_examples()) CheckCount("examples", training.examples(), 1);
  for (const Quantity& quantity : kQuantities) {
    const double value = quantity.In(training.means()).value_or(0);
    if (quantity.share && std::isfinite(value) && (value < 0 || value > 1 + kRounding)) {
      Refuse("{}: got {}, want a share in [0, 1]", quantity.descriptor()->name(), value);
    }
  }
  if (training.values().size() > RunTable::kMostValues) {
    Refuse("values: got {} names, want at most {}", training.values().size(),
           RunTable::kMostValues);
  }
  if (training.values().count("") > 0) Refuse("values: got an empty name, want some text");
  if (training.has_bad_step() && !training.bad_step().has_cause()) {
    Refuse("bad_step.cause: got nothing, want NON_FINITE or RATIO_OUTLIER");
  }
  if (!training.has_ratios()) return;
  const v1::Training::Ratios& ratios = training.ratios();
  if (ratios.counts_size() != kRatioBounds.size() + 1) {
    Refuse("ratios.counts: got {} counts, want {}", ratios.counts_size(), kRatioBounds.size() + 1);
  }
  double total = 0;
  for (const int64_t count : ratios.counts()) {
    CheckCount("ratios.counts", count);
    total += count;
  }
  if (!(ratios.sum() >= 0 && ratios.sum() <= total * kLargestSummand)) {
    Refuse("ratios.sum: got {}, want from 0 to {} for each ratio", ratios.sum(), kLargestSummand);
  }
  if (ratios.has_min() != ratios.has_max() ||
      !(ratios.min() >= 0 && ratios.min() <= ratios.max())) {
    Refuse("ratios.min: got {} with a max of {}, want both or neither, and 0 <= min <= max",
           ratios.min(), ratios.max());
  }
}

// One that names no token.
std::optional<v1::BadStep> BadStepOf(v1::BadStep::Cause cause, const std::string& quantity,
                                     double value) {
  v1::BadStep step;
  step.set_cause(cause);
  step.set_quantity(quantity);
  step.set_value(std::isnan(value) ? NAN : value);
  return step;
}

// These two give what the step says of itself, or else what its numbers show.
std::optional<v1::BadStep> NonFiniteIn(const v1::Training& training) {
  constexpr auto kCause = v1::BadStep::NON_FINITE;
  if (training.has_bad_step() && training.bad_step().cause() == kCause) return training.bad_step();
  for (const Quantity& quantity : kQuantities) {
    const double value = quantity.In(training.means()).value_or(0);
    if (training.tokens() > 0 && !std::isfinite(value)) {
      return BadStepOf(kCause, quantity.descriptor()->name(), value);
    }
  }
  return training.non_finite() ? BadStepOf(kCause, "result", NAN) : std::nullopt;
}

std::optional<v1::BadStep> OutlierIn(const v1::Training& training) {
  constexpr auto kCause = v1::BadStep::RATIO_OUTLIER;
  if (training.has_bad_step() && training.bad_step().cause() == kCause) return training.bad_step();
  const v1::Training::Ratios& ratios = training.ratios();
  if (!ratios.has_max()) return std::nullopt;
  if (ratios.max() > kOutlierRatio) return BadStepOf(kCause, "ratio", ratios.max());
  if (ratios.min() < 1 / kOutlierRatio) return BadStepOf(kCause, "ratio", ratios.min());
  return std::nullopt;
}

}  // namespace

std::string RunLabel(const std::string& name) {
  if (name.empty()) return "default";
  const std::string plain = Printable(name, kLongestName);
  if (plain == name && name.size() <= kLongestName) return name;
  uint32_t hash = 2166136261;  // FNV-1a, which unlike std::hash is the same on every server
  for (const unsigned char c : name) hash = (hash ^ c) * 16777619;
  return fmt::format("{}~{:08x}", plain.substr(0, kLongestName - 9), hash);
}

void RunTable::Run::AddMeans(const Means& means, double weight) {
  for (const Quantity& quantity : kQuantities) {
    const std::optional<double> value = quantity.In(means);
    if (!value) continue;
    Means::GetReflection()->SetDouble(summary.mutable_latest(), quantity.descriptor(), *value);
    if (weight == 0 || !std::isfinite(*value)) continue;
    Sum& sum = sums[quantity.field];
    (*value < 0 ? sum.negative : sum.positive) +=
        weight * std::min(std::fabs(*value), quantity.share ? 1 : kLargestSummand);
    sum.weight += weight;
  }
}

void RunTable::Run::AddRatios(const v1::Training::Ratios& ratios, bool counts, Time now) {
  if (ratios.has_max()) ratio_extremes.Add(ratios.min(), ratios.max(), now);
  if (!counts) return;
  for (size_t i = 0; i < ratio_counts.size(); ++i) ratio_counts[i] += ratios.counts(i);
  ratio_sum = ratio_sum.value_or(0) + ratios.sum();
}

void RunTable::Run::SetValues(const v1::Training& training) {
  if (training.values().empty()) return;
  std::map<std::string, double> merged = values;
  for (const auto& [name, value] : training.values()) {
    merged[RunLabel(name)] = value;
    if (merged.size() > kMostValues) {
      Refuse("values: got the new name '{}', want at most {} names in a run", RunLabel(name),
             kMostValues);
    }
  }
  values = std::move(merged);
}

void RunTable::Observe(const std::string& name, const v1::Training& training, Time now,
                       const Origin& origin) {
  Check(training);
  const std::optional<v1::BadStep> non_finite = NonFiniteIn(training);
  const std::optional<v1::BadStep> outlier = OutlierIn(training);
  // A step with both gets one line, and the step's own account names a token.
  const std::optional<v1::BadStep> bad =
      training.has_bad_step() ? training.bad_step() : (non_finite ? non_finite : outlier);
  const std::string label = RunLabel(name);
  const MutexLock lock(mutex_);
  Run* run = Admit(label, now);
  if (run == nullptr) {
    if (bad) of_dropped_.Add(label, 0, *bad, origin, now);
    return;
  }
  run->SetValues(training);
  run->seen = now;
  v1::RunSummary& summary = run->summary;
  const bool counts = training.tokens() > 0 && !training.evaluation();
  const double weight = training.has_examples() ? training.examples() : training.tokens();
  if (training.tokens() > 0) run->AddMeans(training.means(), counts ? weight : 0);
  if (training.has_ratios()) run->AddRatios(training.ratios(), counts, now);
  if (counts) {
    summary.set_steps(summary.steps() + 1);
    summary.set_tokens(std::min(summary.tokens(), INT64_MAX - kMostTokens) + training.tokens());
  }
  if (non_finite) summary.set_non_finite(summary.non_finite() + 1);
  if (outlier) summary.set_ratio_outliers(summary.ratio_outliers() + 1);
  if (bad) run->bad_steps.Add(label, summary.steps(), *bad, origin, now);
}

void RunTable::ObserveBackward(const std::string& name, int64_t rows, const v1::Report& report,
                               Time now) {
  const MutexLock lock(mutex_);
  // Its Forward has given the run a place, or has been counted as dropped.
  const auto found = runs_.find(RunLabel(name));
  if (found == runs_.end()) return;
  Run& run = found->second;
  run.seen = now;
  if (rows > 0) {
    Means means;
    means.set_no_gradient_share(static_cast<double>(rows - report.rows()) / rows);
    run.AddMeans(means, rows);
  }
  if (report.has_fp8()) {
    const v1::Fp8Report& fp8 = *run.summary.mutable_fp8() = report.fp8();
    ++run.fp8_outcomes[fp8.has_exact_because()
                           ? Spelling(v1::Fp8Report::Obstacle_Name(fp8.exact_because()))
                           : "fp8"];
  }
  if (!report.has_sampling()) return;
  const v1::SamplingReport& sampling = *run.summary.mutable_sampling() = report.sampling();
  ++run.sampling_outcomes[sampling.has_exact_because() ? Spelling(v1::SamplingReport::Obstacle_Name(
                                                             sampling.exact_because()))
                                                       : "sampled"];
}

std::vector<v1::RunSummary> RunTable::List(Time now, std::optional<int64_t> tenant) {
  const MutexLock lock(mutex_);
  Expire(now);
  std::vector<v1::RunSummary> summaries;
  for (const auto& [label, run] : runs_) {
    v1::RunSummary& summary = summaries.emplace_back(run.summary);
    summary.set_idle_seconds(std::max(Seconds(now - run.seen), 0.0));
    run.bad_steps.List(tenant, now, summary);
  }
  return summaries;
}

void RunTable::Collect(Families& out, Time now) {
  std::map<std::string, Run> runs;
  int64_t dropped = 0;
  {
    const MutexLock lock(mutex_);
    Expire(now);
    runs = runs_;
    dropped = dropped_;
  }

  out.Gauge("lossd_runs", "Runs that have series.", runs.size());
  out.Counter("lossd_dropped_steps_total", "Steps left out because there were too many runs.",
              dropped);
  for (const auto& [label, run] : runs) {
    const Families::Labels labels = {{"run", label}};
    out.Counter("lossd_run_steps_total", "Training steps, over all ranks and micro-batches.",
                run.summary.steps(), labels);
    out.Counter("lossd_run_tokens_total", "Live tokens of training steps.", run.summary.tokens(),
                labels);
    out.Counter("lossd_non_finite_total", "Steps with a result that was NaN or infinite.",
                run.summary.non_finite(), labels);
    out.Counter("lossd_ratio_outliers_total",
                "Steps with an importance ratio above 1000 or below 0.001.",
                run.summary.ratio_outliers(), labels);
    out.Gauge("lossd_run_idle_seconds", "Time since the run's last call or report.",
              std::max(Seconds(now - run.seen), 0.0), labels);
    for (const auto& [outcome, count] : run.sampling_outcomes) {
      out.Counter("lossd_sampling_steps_total",
                  "Backward passes that asked for sampling: sampled, or why they were not.", count,
                  {labels[0], {"outcome", outcome}});
    }
    if (const v1::SamplingReport& latest = run.summary.sampling(); latest.has_entries_per_row()) {
      out.Gauge("lossd_sampling_entries_per_row", "The latest step's sampled entries in a row.",
                latest.entries_per_row(), labels);
      out.Gauge("lossd_sampling_relative_error",
                "The latest step's estimate of its gradients' relative error.",
                latest.relative_error(), labels);
    }
    for (const auto& [outcome, count] : run.fp8_outcomes) {
      out.Counter("lossd_fp8_steps_total",
                  "Backward passes that tried FP8: fp8, or why they were exact.", count,
                  {labels[0], {"outcome", outcome}});
    }
    if (const v1::Fp8Report& latest = run.summary.fp8(); latest.has_entries_per_row()) {
      out.Gauge("lossd_fp8_entries_per_row", "The latest FP8 step's exact entries in a row.",
                latest.entries_per_row(), labels);
      out.Gauge("lossd_fp8_relative_error",
                "The latest FP8 step's estimate of its gradients' relative error.",
                latest.relative_error(), labels);
    }
    for (const auto& [name, value] : run.values) {
      out.Gauge("lossd_trainer_value", "The latest that the trainer reported under this name.",
                value, {labels[0], {"name", name}});
    }
    if (!run.ratio_extremes.empty()) {
      out.Gauge("lossd_importance_ratio_min", "The smallest in the minute up to the latest step.",
                run.ratio_extremes.min(), labels);
      out.Gauge("lossd_importance_ratio_max", "The largest in the minute up to the latest step.",
                run.ratio_extremes.max(), labels);
    }
    if (run.ratio_sum) {
      out.Histogram("lossd_importance_ratio", "Each token's probability over its old one.",
                    kRatioBounds, run.ratio_counts, *run.ratio_sum, labels);
    }
    for (const Quantity& quantity : kQuantities) {
      const std::string name = "lossd_" + quantity.descriptor()->name();
      if (const auto latest = quantity.In(run.summary.latest())) {
        out.Gauge(name, fmt::format("The latest step's {}.", quantity.meaning), *latest, labels);
      }
      if (!run.sums.contains(quantity.field)) continue;
      const Sum& sum = run.sums.at(quantity.field);
      out.Counter(name + "_weight_total", "Tokens or pairs of the steps that had " + name + ".",
                  sum.weight, labels);
      const std::string total = name + "_sum_total";
      const std::string help = "The sum over steps of weight times the magnitude of " + name + ".";
      if (quantity.share) {
        out.Counter(total, help, sum.positive, labels);
      } else {
        out.Counter(total, help, sum.positive, {labels[0], {"sign", "positive"}});
        out.Counter(total, help, sum.negative, {labels[0], {"sign", "negative"}});
      }
    }
  }
}

void RunTable::Expire(Time now) {
  std::erase_if(runs_,
                [&](const auto& run) { return Seconds(now - run.second.seen) > idle_seconds_; });
}

RunTable::Run* RunTable::Admit(const std::string& label, Time now) {
  Expire(now);
  if (const auto found = runs_.find(label); found != runs_.end()) return &found->second;
  if (std::ssize(runs_) >= max_runs_) {
    const auto idlest =
        std::ranges::min_element(runs_, {}, [](const auto& run) { return run.second.seen; });
    if (Seconds(now - idlest->second.seen) < kYieldSeconds) {
      ++dropped_;
      if (!warned_ || Seconds(now - *warned_) >= kYieldSeconds) {
        warned_ = now;
        spdlog::warn("run '{}' gets no metrics: {} others are active", label, max_runs_);
      }
      return nullptr;
    }
    runs_.erase(idlest);
  }
  Run& run = runs_[label];
  run.summary.set_name(label);
  return &run;
}

}  // namespace lossd
