// The training series of each run. `run` is the only label that clients choose, so runs are capped
// in number and expire.
#pragma once

#include <array>
#include <chrono>
#include <map>
#include <optional>

#include "base/mutex.h"
#include "engine/losses/ratios.h"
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

  RunTable(int max_runs, double idle_seconds) : max_runs_(max_runs), idle_seconds_(idle_seconds) {}

  // Refuses impossible values. Drops the step if its run finds no place.
  void Observe(const std::string& name, const v1::Training& training, Time now);
  void ObserveSampling(const std::string& name, const v1::SamplingReport& report, Time now);
  std::vector<v1::RunSummary> List(Time now);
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
  };

  void Expire(Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Run* Admit(const std::string& label, Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int max_runs_;
  const double idle_seconds_;
  Mutex mutex_;
  std::map<std::string, Run> runs_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Time> warned_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
