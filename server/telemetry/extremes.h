// The smallest and largest of the values that came in the minute up to the latest.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>

namespace lossd {

// Many steps pass between two scrapes, so a gauge of the latest alone would miss nearly every
// spike.
class RecentExtremes {
 public:
  using Time = std::chrono::steady_clock::time_point;

  void Add(double min, double max, Time now) {
    if (seconds_.empty() || now - seconds_.back().began >= std::chrono::seconds(1)) {
      seconds_.push_back({now, min, max});
    }
    seconds_.back().min = std::min(seconds_.back().min, min);
    seconds_.back().max = std::max(seconds_.back().max, max);
    while (now - seconds_.front().began > std::chrono::seconds(61)) seconds_.pop_front();
  }

  bool empty() const { return seconds_.empty(); }
  double min() const { return std::ranges::min(seconds_, {}, &Second::min).min; }
  double max() const { return std::ranges::max(seconds_, {}, &Second::max).max; }

 private:
  struct Second {
    Time began;
    double min;
    double max;
  };
  std::deque<Second> seconds_;
};

}  // namespace lossd
