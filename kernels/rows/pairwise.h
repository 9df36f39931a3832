// Divergences that add up one term for each entry of two matrices.
#pragma once

#include <cfloat>

#include "kernels/jensen_shannon.h"
#include "kernels/rows/team.h"

namespace lossd {

// x is the input that gets the gradient, and y the constant.
struct Pairwise {
  enum class Kind : int32_t {
    kKl,              // x = ln q, y = p; `floor` lies under p in its logarithm
    kLogKl,           // x = ln q, y = ln p
    kReverseKl,       // x = ln q, y = ln p
    kJensenShannon,   // x = ln q, y = ln p
    kTotalVariation,  // x and y are probabilities
  };
  Kind kind;
  float floor = 0;
  Mixture mixture = {};

  // Replaces x by the terms and y by their derivatives with respect to x.
  LOSSD_HD void Apply(Pack& x, Pack& y) const {
    const auto each = [&](auto term) {
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) term(x[i], y[i]);
    };
    switch (kind) {
      case Kind::kKl:
        return each([&](float& a, float& b) {
          a = b == 0 ? 0 : b * (FastLog(fmaxf(b, fmaxf(floor, FLT_MIN))) - a);
          b = -b;
        });
      case Kind::kLogKl:
        return each([](float& a, float& b) {
          const float p = FastExp(b);
          a = p == 0 ? 0 : p * (b - a);
          b = -p;
        });
      case Kind::kReverseKl:
        return each([](float& a, float& b) {
          const float q = FastExp(a);
          a = q == 0 ? 0 : q * (a - b);
          b = a + q;
        });
      case Kind::kJensenShannon: {
        const auto with = [&](auto ratios_of) {
          each([&](float& a, float& b) {
            const MixtureRatios ratios = ratios_of(ClampMasked(b), ClampMasked(a));
            const float of_q = mixture.complement * FastExp(a) * ratios.of_q;
            a = mixture.beta * FastExp(b) * ratios.of_p + of_q;
            b = of_q;
          });
        };
        if (mixture.lopsided() || fmaxf(MaxOf(x), MaxOf(y)) > kLikely) {
          return with([&](float log_p, float log_q) { return mixture.Precise(log_p, log_q); });
        }
        return with([&](float log_p, float log_q) { return mixture.Fast(log_p, log_q); });
      }
      case Kind::kTotalVariation:
        return each([](float& a, float& b) {
          const float gap = a - b;
          a = fabsf(gap) / 2;
          b = gap > 0 ? 0.5f : gap < 0 ? -0.5f : gap;  // 0 on a tie; NaN stays NaN
        });
    }
  }
};

// Value and gradient in one launch.
struct PairwiseRows {
  Pairwise divergence;
  Matrix x;                // [N, V]
  Matrix y;                // [N, V]
  const int32_t* targets;  // [N]; negative where masked
  const RowGrad* grads;    // [N]
  Matrix upstream;         // [N, V]: a further factor on each entry's gradient, or absent
  float* sums;             // [N], out
  Matrix terms;            // [N, V], out, or absent
  Matrix gradient;         // [N, V], out, or absent

  int64_t rows() const { return x.rows; }
  int64_t width() const { return x.cols; }

  struct Sum {
    float value = 0;
    LOSSD_HD void Merge(const Sum& other) { value += other.value; }
  };

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const bool live = targets[row] >= 0;
    const float grad = grads[row].value;
    const auto fold = [&](Sum& sum, int first, Pack& term, Pack& slope) {
      if (live) {
        divergence.Apply(term, slope);
        FillTail<Team>(term, first, x.cols, 0);
        if (upstream) {
          const Pack factors = team.Load(upstream[row], first);
          LOSSD_UNROLL
          for (int i = 0; i < kPack; ++i) slope[i] *= factors[i];
        }
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) {
          sum.value += term[i];
          slope[i] *= grad;
        }
      }
      if (terms) team.Store(terms[row], first, term);
      if (gradient) team.Store(gradient[row], first, slope);
    };
    const Sum sum =
        team.template Reduce<Sum>(x.cols, live ? x[row] : Row{}, live ? y[row] : Row{}, fold);
    if (team.leader()) sums[row] = sum.value;
  }
};

}  // namespace lossd
