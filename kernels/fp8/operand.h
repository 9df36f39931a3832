// The scales with which the weight or the hidden states become e4m3, and the noise that this adds.
//
// Each feature has a scale of its own, so an outlier costs the others nothing:
//   value = mean[feature] + scale[feature] * e4m3
#pragma once

#include "kernels/fp8/format.h"
#include "kernels/rows/combine.h"

namespace lossd {

// A pack of a term's row i, in fp32.
template <class Team>
LOSSD_HD Pack LoadTerm(const Term& term, int64_t i, int first) {
  const Row row = term.row(i);
  Pack pack = Team::Load(row, first);
  RoundPack(term.rounding, pack);
  const float factor = row.data != nullptr ? term.factor(i) : 0;
  LOSSD_UNROLL
  for (float& value : pack.values) value *= factor;
  return pack;
}

// Each is [1, features] fp32.
struct FeatureScales {
  Matrix means;
  Matrix scales;
  Matrix inverses;  // of the scales
};

// Each is [groups, features] fp32. Group g has the rows g, g + groups, and so on.
struct FeatureRanges {
  Matrix sums;
  Matrix lows;
  Matrix highs;
};

// An item is a pack of one group. There are no more groups than rows.
struct MeasureFeatures {
  Term in;
  int64_t count;  // of its rows
  FeatureRanges out;

  LOSSD_HD int64_t packs() const { return CeilDiv(out.sums.cols, kPack); }
  LOSSD_HD int64_t items() const { return out.sums.rows * packs(); }

  template <class Team>
  LOSSD_HD void Run(int64_t item) const {
    const int64_t group = item / packs();
    const int first = item % packs() * kPack;
    Pack sum = LoadTerm<Team>(in, group, first);
    Pack low = sum;
    Pack high = sum;
    for (int64_t row = group + out.sums.rows; row < count; row += out.sums.rows) {
      const Pack values = LoadTerm<Team>(in, row, first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        sum[i] += values[i];
        low[i] = values[i] < low[i] ? values[i] : low[i];
        high[i] = values[i] > high[i] ? values[i] : high[i];
      }
    }
    Team::Store(out.sums[group], first, sum);
    Team::Store(out.lows[group], first, low);
    Team::Store(out.highs[group], first, high);
  }
};

// An item is a feature.
struct ChooseScales {
  FeatureRanges ranges;
  int64_t count;  // of the rows that were measured
  bool centres;   // or else the means are 0
  FeatureScales out;

  LOSSD_HD int64_t items() const { return ranges.sums.cols; }

  template <class Team>
  LOSSD_HD void Run(int64_t feature) const {
    float sum = 0;
    float low = INFINITY;
    float high = -INFINITY;
    for (int64_t group = 0; group < ranges.sums.rows; ++group) {
      sum += ranges.sums[group].Get(feature);
      low = fminf(low, ranges.lows[group].Get(feature));
      high = fmaxf(high, ranges.highs[group].Get(feature));
    }
    const float mean = centres ? sum / count : 0;
    // A constant feature has no range. Adding 0 * sum passes on a NaN, which fmaxf drops.
    const float range = fmaxf(fmaxf(high - mean, mean - low), 0x1p-100f) + 0 * sum;
    out.means[0].Set(feature, mean);
    out.scales[0].Set(feature, range / kLargestE4M3);
    out.inverses[0].Set(feature, kLargestE4M3 / range);
  }
};

// For each row of an operand, the variance that it adds to a product when a tail entry of 1 meets
// it, summed over the features. Both are rounded, and independently.
struct OperandNoise {
  Term in;
  FeatureScales features;
  Matrix out;  // [1, rows]

  int64_t rows() const { return out.cols; }
  int64_t width() const { return features.means.cols; }

  struct Variance {
    float sum = 0;
    LOSSD_HD void Merge(const Variance& other) { sum += other.sum; }
  };

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t i) const {
    const Row row = in.row(i);
    const float factor = row.data != nullptr ? in.factor(i) : 0;
    const auto fold = [&](Variance& variance, int first, Pack& values, Pack& means) {
      RoundPack(in.rounding, values);
      const Pack scales = team.Load(features.scales[0], first);
      LOSSD_UNROLL
      for (int k = 0; k < kPack; ++k) {
        const float size = fabsf(values[k] * factor - means[k]);
        // Far below its feature's largest, a value is rounded to whole subnormal steps.
        const float step = scales[k] * E4M3::kSubnormalStep;
        variance.sum += (E4M3::kVariance + E5M2::kVariance) * size * size +
                        step * (size < step / 6 ? size : step / 6);
      }
    };
    const auto total =
        team.template Reduce<Variance>(features.means.cols, row, features.means[0], fold);
    if (team.leader()) out[0].Set(i, total.sum);
  }
};

}  // namespace lossd
