// The generalised Jensen-Shannon divergence of one entry, in log space.
#pragma once

#include "base/portable.h"

namespace lossd {

// ln(p / m) and ln(q / m). Both are exactly 0 where p = q, and finite for any finite logarithms.
struct MixtureRatios {
  float of_p;
  float of_q;
};

// An entry whose log-probability is above this is one of a row's few large ones.
inline constexpr float kLikely = -2;

// The mixture m = beta * p + (1 - beta) * q. Both weights are kept, as fp32 cannot tell a beta near
// 1 from 1.
struct Mixture {
  float beta = 0.5;
  float complement = 0.5;

  static Mixture Of(double beta) {
    return {static_cast<float>(beta), static_cast<float>(1 - beta)};
  }

  LOSSD_HD bool lopsided() const {
    const float smaller = fminf(beta, complement);
    return smaller > 0 && smaller < 0x1p-5f;
  }

  // The two methods below need both weights to be above 0.

  // Off by about 5e-7, however small the ratios are. That is too much for a likely entry, on which
  // two confident models differ by less, and for every entry of a lopsided mixture, whose whole
  // divergence is of the size of the smaller weight.
  LOSSD_HD MixtureRatios Fast(float log_p, float log_q) const {
    const float gap = log_p - log_q;
    const float smaller = FastExp(-fabsf(gap));  // over the larger probability
    // Only the weight is selected. A choice between formulas would compile to a branch for each
    // entry, across which a pack's exponentials cannot overlap.
    const float of_smaller = gap < 0 ? beta : complement;
    const float mixture = FastLog(1 + of_smaller * (smaller - 1));
    return {fminf(gap, 0.0f) - mixture, fminf(-gap, 0.0f) - mixture};
  }

  // Accurate relative to each ratio.
  LOSSD_HD MixtureRatios Precise(float log_p, float log_q) const {
    return {-LogBlend(beta, complement, log_q - log_p), -LogBlend(complement, beta, log_p - log_q)};
  }

 private:
  // ln(a + b * e^x), where a + b = 1.
  LOSSD_COLD static float LogBlend(float a, float b, float x) {
    if (x > 60) return x + logf(b + a * expf(-x));
    const float excess = b * expm1f(x);
    return excess > -0.5f ? log1pf(excess) : logf(a + b * expf(x));
  }
};

}  // namespace lossd
