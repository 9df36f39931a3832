// Counts time once, however many calls it was spent on.
#pragma once

#include <algorithm>
#include <map>

#include "base/mutex.h"

namespace lossd {

// A call is handed to the GPU while the one before it is still running, so under load the calls'
// compute stages add up to twice the time that has passed. Thread-safe.
class BusyTime {
 public:
  // Returns the part of the span that no earlier one has covered. Spans may come in any order.
  double Add(double begin, double end) {
    if (!(begin < end)) return 0;
    const MutexLock lock(mutex_);
    double covered = 0;
    auto each = spans_.lower_bound(begin);
    for (; each != spans_.end() && each->second <= end; each = spans_.erase(each)) {
      covered += each->first - each->second;
      begin = std::min(begin, each->second);
      end = std::max(end, each->first);
    }
    spans_[end] = begin;
    if (spans_.size() > kMostSpans) spans_.erase(spans_.begin());
    return std::max(end - begin - covered, 0.0);
  }

 private:
  static constexpr size_t kMostSpans = 4096;

  Mutex mutex_;
  // Disjoint. The beginning of each, by its end.
  std::map<double, double> spans_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
