// The training series of each run. Clients choose the names of runs and of their own values, which
// become labels, so both are capped in number and expire.
#pragma once

#include <array>
#include <chrono>
#include <map>
#include <optional>

#include "base/mutex.h"
#include "engine/losses/ratios.h"
#include "server/telemetry/bad_steps.h"
#include "server/telemetry/extremes.h"
#include "server/telemetry/families.h"

namespace lossd {

// A run's name as metrics and logs show it. One that is long or not plain ASCII is shortened, and
// ends in a hash so that it stays apart from others.
std::string RunLabel(const std::string& name);

// The training metrics of at most `max_runs` runs. Owned by Telemetry. Thread-safe.
class RunTable {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // A full table gives a new run the place of one that has been idle for this long.
  static constexpr double kYieldSeconds = 60;
  // The names in Training.values, for each run.
  static constexpr size_t kMostValues = 32;

  RunTable(int max_runs, double idle_seconds) : max_runs_(max_runs), idle_seconds_(idle_seconds) {}

  // Refuses impossible values. Drops the step if its run finds no place.
  void Observe(const std::string& name, const v1::Training& training, Time now,
               const Origin& origin = {});
  // `rows` were scored in the step's Forward.
  void ObserveBackward(const std::string& name, int64_t rows, const v1::Report& report, Time now);
  // With a tenant, leaves out the bad steps of the others.
  std::vector<v1::RunSummary> List(Time now, std::optional<int64_t> tenant = {});
  void Collect(Families& out, Time now);

 private:
  // A counter must not fall, so the two signs are summed apart.
  struct Sum {
    double positive = 0;
    double negative = 0;
    double weight = 0;
  };
  struct Run {
    v1::RunSummary summary;
    Time seen;
    std::map<int, Sum> sums;  // by field of v1::Means
    std::array<uint64_t, kRatioBounds.size() + 1> ratio_counts{};
    std::optional<double> ratio_sum;
    std::map<std::string, int64_t> sampling_outcomes;
    std::map<std::string, int64_t> fp8_outcomes;
    RecentExtremes ratio_extremes;
    std::map<std::string, double> values;  // the trainer's own, by label
    BadSteps bad_steps;

    // Sets the latest values, and adds the finite ones to the sums unless `weight` is 0.
    void AddMeans(const v1::Means& means, double weight);
    void AddRatios(const v1::Training::Ratios& ratios, bool counts, Time now);
    // Refuses names beyond kMostValues, and then sets none.
    void SetValues(const v1::Training& training);
  };

  void Expire(Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Run* Admit(const std::string& label, Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int max_runs_;
  const double idle_seconds_;
  Mutex mutex_;
  std::map<std::string, Run> runs_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  BadSteps of_dropped_ ABSL_GUARDED_BY(mutex_);  // a run without a place still gets log lines
  std::optional<Time> warned_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
