// The scales with which the weight or the hidden states become e4m3, and the noise that this adds.
//
// Each feature has a scale of its own, so an outlier costs the others nothing:
//   value = mean[feature] + scale[feature] * e4m3
#pragma once

#include "kernels/fp8/format.h"
#include "kernels/rows/combine.h"

namespace lossd {

// The usual operand: bf16 in whole, aligned pairs of packs.
inline bool IsUsualBf16(const Term& term) {
  return term.source.InWholePacksOf(DType::kBF16) && term.source.cols % kFp8Alignment == 0 &&
         term.rounding == DType::kF32;
}

// With a Team of whole packs, the next two take the term to be that.

template <class Team>
LOSSD_HD void PrefetchTerm(const Term& term, int64_t i, int first) {
  if (!Team::kWholePacks || term.rows != nullptr) return;
  PrefetchToL2(static_cast<const uint16_t*>(term.source.data) + i * term.source.stride + first);
}

// A pack of a term's row i, in fp32.
template <class Team>
LOSSD_HD Pack LoadTerm(const Term& term, int64_t i, int first) {
  Pack pack;
  if constexpr (Team::kWholePacks) {
    // Without a branch, so that a thread's loads can all be in flight at once.
    const int32_t row = term.rows != nullptr ? term.rows[i] : static_cast<int32_t>(i);
    const auto* values = static_cast<const uint16_t*>(term.source.data) + first;
    const SixteenBytes bytes =
        *reinterpret_cast<const SixteenBytes*>(values + (row < 0 ? 0 : row) * term.source.stride);
    const float factor = term.factor(i);
    LOSSD_UNROLL
    for (int k = 0; k < kPack; ++k) {
      pack[k] = row < 0 ? 0 : factor * FromBf16(bytes.words[k / 2] >> k % 2 * 16);
    }
  } else {
    const Row row = term.row(i);
    pack = Team::Load(row, first);
    RoundPack(term.rounding, pack);
    const float factor = row.data != nullptr ? term.factor(i) : 0;
    LOSSD_UNROLL
    for (float& value : pack.values) value *= factor;
  }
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

  bool usual() const { return IsUsualBf16(in); }

  template <class Team>
  LOSSD_HD void Run(int64_t item) const {
    constexpr int kInFlight = Team::kWholePacks ? 8 : 4;
    const int64_t groups = out.sums.rows;
    const int64_t group = item / packs();
    const int first = item % packs() * kPack;
    Pack sum{};
    Pack low = LoadTerm<Team>(in, group, first);
    Pack high = low;
    for (int64_t base = group; base < count; base += kInFlight * groups) {
      // Past the end the first row is read again, so that no branch stands between the loads.
      Pack values[kInFlight];
      LOSSD_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int64_t row = base + k * groups;
        values[k] = LoadTerm<Team>(in, row < count ? row : group, first);
      }
      LOSSD_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const float counts = base + k * groups < count ? 1 : 0;
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) {
          sum[i] += counts * values[k][i];
          low[i] = fminf(low[i], values[k][i]);
          high[i] = fmaxf(high[i], values[k][i]);
        }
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
      const auto of = [&](const Matrix& parts) {
        return static_cast<const float*>(parts.data)[group * parts.stride + feature];
      };
      sum += of(ranges.sums);
      low = fminf(low, of(ranges.lows));
      high = fmaxf(high, of(ranges.highs));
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

  bool usual() const { return IsUsualBf16(in); }
  LOSSD_HD OperandNoise AsUsual() const {
    OperandNoise known = *this;
    known.in.source.dtype = DType::kBF16;
    known.in.rounding = DType::kF32;
    known.features.means.dtype = known.features.scales.dtype = DType::kF32;
    return known;
  }

  struct Variance {
    float sum = 0;
    LOSSD_HD void Merge(const Variance& other) { sum += other.sum; }
  };

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t i) const {
    Row row = in.row(i);
    row.dtype = in.source.dtype;  // even for a row of zeros, so that it can be a constant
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
                        step * fminf(size, step * (1.0f / 6));
      }
    };
    const auto total =
        team.template Reduce<Variance>(features.means.cols, row, features.means[0], fold);
    if (team.leader()) out[0].Set(i, total.sum);
  }
};

}  // namespace lossd
