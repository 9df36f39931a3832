// The generalised Jensen-Shannon divergence of one entry, in log space.
#pragma once

#include "base/portable.h"

namespace lossd {

// ln(p / m) and ln(q / m) for m = beta * p + (1 - beta) * q, where 0 < beta < 1.
// Both are exactly 0 where p = q, and finite for any finite logarithms.
struct MixtureRatios {
  float of_p;
  float of_q;

  LOSSD_HD MixtureRatios(float log_p, float log_q, float beta) {
    const float gap = log_p - log_q;
    const float smaller = FastExp(-fabsf(gap));  // over the larger probability
    const float mixture = FastLog(gap < 0   ? beta * smaller + (1 - beta)
                                  : gap > 0 ? (1 - beta) * smaller + beta
                                            : smaller);
    of_p = fminf(gap, 0.0f) - mixture;
    of_q = fminf(-gap, 0.0f) - mixture;
  }
};

}  // namespace lossd
