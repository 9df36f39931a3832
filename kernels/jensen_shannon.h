// The generalised Jensen-Shannon divergence of one entry, in log space.
#pragma once

#include "kernels/portable.h"

namespace lossd {

// ln(p / m) and ln(q / m) for m = beta * p + (1 - beta) * q, where 0 < beta < 1.
// Both are exactly 0 where p = q, and finite for any finite logarithms.
struct MixtureRatios {
  float of_p;
  float of_q;

  LOSSD_HD MixtureRatios(float log_p, float log_q, float beta) {
    const float gap = log_p - log_q;
    const float smaller = gap < 0 ? beta : 1 - beta;  // the smaller probability's share of m
    const float larger = gap < 0 ? 1 - beta : beta;
    const float mixture = gap == 0 ? 0 : FastLog(larger + smaller * FastExp(-fabsf(gap)));
    of_p = fminf(gap, 0.0f) - mixture;
    of_q = fminf(-gap, 0.0f) - mixture;
  }
};

}  // namespace lossd
