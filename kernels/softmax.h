// The arithmetic of one softmax row: its statistics, and the gradient that follows from them.
#pragma once

#include "base/portable.h"

namespace lossd {

// Stands for a logit of -inf. Being finite, it gives 0 rather than NaN in p * log p.
inline constexpr float kMasked = -1e30f;
// Where a running maximum starts: above kMasked, so that masked columns add nothing to a sum.
inline constexpr float kLowest = -1e29f;
inline constexpr int32_t kNoColumn = 0x7fffffff;

// Keeps NaN, which fmaxf would drop.
LOSSD_HD float ClampMasked(float x) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(kMasked));
  return x;
#else
  return x < kMasked ? kMasked : x;
#endif
}

// For results: turns what kMasked has left, under any sane scale, back into -inf.
LOSSD_HD float Unmask(float x) { return x < kMasked * 1e-5f ? -INFINITY : x; }

// Scale, softcap and temperature, in that order, applied to a logit that includes its bias.
struct Transform {
  float inner = 1;
  float cap = 0;  // softcap / temperature, or 0 without a softcap
  float inverse_cap = 0;

  static Transform Of(double temperature, double scale = 1, double softcap = 0) {
    if (softcap == 0) return {static_cast<float>(scale / temperature)};
    return {static_cast<float>(scale / softcap), static_cast<float>(softcap / temperature),
            static_cast<float>(temperature / softcap)};
  }

  // With one more division, by this temperature.
  LOSSD_HD Transform Over(float temperature) const {
    if (capped()) return {inner, cap / temperature, inverse_cap * temperature};
    return {inner / temperature};
  }

  LOSSD_HD bool capped() const { return cap != 0; }
  LOSSD_HD bool identity() const { return !capped() && inner == 1; }

  // The derivative is gain() * Slope(z).
  LOSSD_HD float gain() const { return capped() ? inner * cap : inner; }
  LOSSD_HD float Slope(float z) const {
    const float t = z * inverse_cap;
    return fmaxf(1 - t * t, 0.0f);
  }

  // In place, on N logits that are no lower than kMasked.
  template <int N>
  LOSSD_HD void Apply(float (&z)[N]) const {
    if (capped()) {
      LOSSD_UNROLL
      for (int i = 0; i < N; ++i) z[i] = UnfusedProduct(cap, tanhf(z[i] * inner));
    } else if (inner != 1) {
      LOSSD_UNROLL
      for (int i = 0; i < N; ++i) z[i] = UnfusedProduct(z[i], inner);
    }
  }
};

// Sums over some of a row's columns. The exponential sums leave the target out, which keeps
// 1 - p(target) exact however confident the row is.
struct alignas(16) Partial {
  float max = kLowest;
  float sum = 0;               // of e^d, where d = z - max
  float moment = 0;            // of d * e^d
  float square = 0;            // of e^2d
  float logit_sum = 0;         // of class_weight * z, target included
  float target = 0;            // z of the target, or 0 if it is not among these columns
  int32_t argmax = kNoColumn;  // where `max` is, if that was tracked; the lowest on a tie

  // Restates the sums for a larger maximum.
  LOSSD_HD void Raise(float new_max) {
    const float gap = max - new_max;
    const float factor = FastExp(gap);
    moment = factor * moment + factor * gap * sum;
    sum = UnfusedProduct(sum, factor);
    square *= factor * factor;
    max = new_max;
  }

  // Adds a logit that is at most `max`, and returns e^(z - max).
  LOSSD_HD float Add(float z) {
    const float d = z - max;
    const float e = FastExp(d);
    sum += e;
    moment += e * d;
    square += e * e;
    return e;
  }

  // Leaves the target no mass, unless no other column has any. The sums then stay finite, and
  // their top is kLowest.
  LOSSD_HD void DropTarget() { target = kLowest; }

  LOSSD_HD void Merge(Partial other) {
    if (other.max > max || (other.max == max && other.argmax < argmax)) argmax = other.argmax;
    const float top = fmaxf(max, other.max);
    Raise(top);
    other.Raise(top);
    sum += other.sum;
    moment += other.moment;
    square += other.square;
    logit_sum += other.logit_sum;
    target += other.target;
  }
};

// What scoring learns about a row. z is the transformed logit and p its softmax.
struct RowStats {
  float logp;  // ln p(target)
  float rest;  // 1 - p(target)
  float target_logit;
  float rival_logit;  // the largest z but the target's
  int32_t rival;      // its column: see LogitOptions::track_from
  float top_prob;     // p = top_prob * e^(z - top), off the target
  float log_total;    // log-sum-exp less top()
  float entropy;
  float log_sum_sq;  // ln of the sum of p^2
  float logit_sum;   // sum of class_weight * z; only with `extras`
  float kept_scale;  // e^(z - top) * slope = kept_scale * the kept matrix, off the target

  LOSSD_HD float top() const { return rival_logit > target_logit ? rival_logit : target_logit; }
  double lse() const { return static_cast<double>(top()) + log_total; }
  // The lowest column on a tie. Only with `extras`.
  int32_t argmax(int32_t target) const {
    const bool beaten =
        rival_logit > target_logit || (rival_logit == target_logit && rival < target);
    return beaten ? rival : target;
  }
};

// `all` covers the whole row. Leaves kept_scale to the caller.
LOSSD_HD RowStats Finish(Partial all) {
  RowStats stats{};
  stats.target_logit = all.target;
  stats.rival_logit = all.max;
  stats.rival = all.argmax;
  all.Raise(stats.top());
  const float gap = all.target - stats.top();
  const float own = expf(gap);
  const float total = all.sum + own;
  stats.log_total = gap == 0 ? log1pf(all.sum) : logf(total);
  stats.top_prob = 1 / total;
  stats.logp = Unmask(gap - stats.log_total);
  stats.rest = all.sum / total;
  stats.entropy = stats.log_total - (all.moment + own * gap) / total;
  stats.log_sum_sq = logf(all.square + own * own) - 2 * stats.log_total;
  stats.logit_sum = Unmask(all.logit_sum);
  return stats;
}

// Scoring takes any logit below kMasked for -inf. But a finite mask, such as float32's lowest
// number, gives its token a finite log-probability, which a trainer may multiply by 0. `raw` is the
// target's logit before the transform, or just its bias, beside which the rest vanishes.
LOSSD_HD void UnmaskTarget(float raw, const Transform& transform, RowStats& stats) {
  const float z = raw * transform.inner;
  if (transform.capped() || !(z < 0 && fminf(raw, z) < kMasked * 1e-6f)) return;
  stats.logp = z - stats.top() - stats.log_total;
}

// The derivative of the loss with respect to each statistic of a row.
struct RowGrad {
  float logp = 0;
  float lse = 0;
  float lse_square = 0;  // with respect to lse^2
  float entropy = 0;
  float logit_sum = 0;
  float value = 0;  // for a divergence: with respect to the row's value
  // With sets of tokens. `scores` is the factor on a vector of derivatives, one for each of the
  // row's score ids and top ids: see Loss::DifferentiateScores.
  float rest_logp = 0;
  float scores = 0;

  bool is_zero() const {
    return logp == 0 && lse == 0 && lse_square == 0 && entropy == 0 && logit_sum == 0 &&
           value == 0 && rest_logp == 0 && scores == 0;
  }
  void AddScaled(const RowGrad& other, float factor) {
    // A statistic that the loss does not read stays unread even if `factor` has overflowed.
    const auto scaled = [factor](float x) { return x == 0 ? 0 : factor * x; };
    logp += scaled(other.logp);
    lse += scaled(other.lse);
    lse_square += scaled(other.lse_square);
    entropy += scaled(other.entropy);
    logit_sum += scaled(other.logit_sum);
    value += scaled(other.value);
    rest_logp += scaled(other.rest_logp);
    scores += scaled(other.scores);
  }
};

// The gradient of a row's raw logits. With d = z - top, a column's is
//   slope(z) * (e^d * (a + b * d) + c * class_weight),
// except for the target's, which is `entry`.
struct Coefficients {
  float top = 0;
  float a = 0;
  float b = 0;
  float c = 0;
  float entry = 0;
  int32_t target = 0;
};

LOSSD_HD Coefficients Differentiate(const RowStats& stats, const RowGrad& grad, int32_t target,
                                    float target_weight, const Transform& transform) {
  const float gain = transform.gain();
  const float of_lse = grad.lse + 2 * grad.lse_square * (stats.top() + stats.log_total);
  float entry = grad.logp * stats.rest + grad.logit_sum * target_weight;
  if (of_lse != 0 || grad.entropy != 0) {
    entry += expf(stats.logp) * (of_lse - grad.entropy * (ClampMasked(stats.logp) + stats.entropy));
  }
  const float of_p = of_lse - grad.logp - grad.entropy * (stats.entropy - stats.log_total);
  return {stats.top(),
          gain * stats.top_prob * of_p,
          -gain * stats.top_prob * grad.entropy,
          gain * grad.logit_sum,
          gain * transform.Slope(stats.target_logit) * entry,
          target};
}

// Matrices that feed the gradient products are scaled to about this size, which keeps fp16 from
// underflowing. bf16 and fp32 do not mind.
inline constexpr float kHeadroom = 0x1p14f;

}  // namespace lossd
