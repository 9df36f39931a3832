// The histogram of importance ratios that a step reports, and their extremes.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "lossd/v1/telemetry.pb.h"

namespace lossd {

// As listed in telemetry.proto. Finest around 1, where an on-policy step's ratios all lie.
inline constexpr std::array kRatioBounds = {0.1,  0.25,  0.5,   0.7,  0.8,  0.9, 0.95,
                                            0.99, 0.999, 1.001, 1.01, 1.05, 1.1, 1.2,
                                            1.3,  1.5,   2.0,   4.0,  10.0};

// The most that one value adds to a running sum. A sum that had taken in 1e20 would round every
// later step away.
inline constexpr double kLargestSummand = 1e6;

// A ratio above this, or below its inverse, is an outlier. A few updates, or another kernel's
// rounding, move a rare token's probability by a factor of ten or so, but not by this much.
inline constexpr double kOutlierRatio = 1e3;

// Leaves NaN out.
inline void AddRatio(double ratio, v1::Training::Ratios& ratios) {
  if (std::isnan(ratio)) return;
  ratios.mutable_counts()->Resize(kRatioBounds.size() + 1, 0);
  const auto bucket = std::ranges::lower_bound(kRatioBounds, ratio) - kRatioBounds.begin();
  ratios.set_counts(bucket, ratios.counts(bucket) + 1);
  ratios.set_sum(ratios.sum() + std::min(ratio, kLargestSummand));
}

}  // namespace lossd
