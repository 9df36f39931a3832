// A run's bad steps: their log lines, and the latest few for `lossd status`.
#pragma once

#include <chrono>
#include <deque>
#include <map>

#include "lossd/v1/telemetry.pb.h"
#include "server/telemetry/origin.h"

namespace lossd {

// Owned by RunTable, under whose lock it is used.
class BadSteps {
 public:
  using Time = std::chrono::steady_clock::time_point;

  static constexpr size_t kKept = 5;
  // A run that has diverged is bad in every step, so each cause gets at most one line in this time.
  // The first, which matters most, is never held back, and the next counts those in between.
  static constexpr std::chrono::seconds kQuietTime{10};

  // `run` is a label, and `steps` its count so far.
  void Add(const std::string& run, int64_t steps, v1::BadStep step, const Origin& origin, Time now);
  // Appends those of one tenant, or of all.
  void List(std::optional<int64_t> tenant, Time now, v1::RunSummary& summary) const;

 private:
  struct Entry {
    v1::BadStep step;
    int64_t tenant;
    Time time;
  };
  struct RateLimit {
    std::optional<Time> logged;
    int64_t suppressed = 0;
  };

  std::deque<Entry> latest_;
  std::map<v1::BadStep::Cause, RateLimit> limits_;
};

}  // namespace lossd
