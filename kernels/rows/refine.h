// Undoes the bias of tensor cores in the log-probabilities of rows with large logits.
//
// A tensor core rounds its running sum toward zero after every 16 products, so a logit z comes out
// short by up to H * |z| * 2^-28: 2e-3 at H = 4,096 and z = 200. This kernel takes the two logits
// that decide a row's odds again in plain fp32: the target's, and the largest other, which stands
// for all that are near enough to the top to matter.
#pragma once

#include "kernels/rows/score.h"

namespace lossd {

struct RefineRows {
  // Logits nearer to 0 than this are off by less than 1.8e-4.
  static float TrackFrom(int64_t width) { return 49152.0f / width; }

  Matrix hidden;  // [rows, H], and the adapter's columns
  Matrix weight;  // [V, H]; of any type, and read as if cast to that of `hidden`
  LogitOptions options;
  const int32_t* targets;  // [rows]
  RowStats* stats;         // [rows], updated

  int64_t rows() const { return hidden.rows; }
  int64_t width() const { return hidden.cols; }
  static int reductions() { return 1; }

  struct Dots {
    float target = 0;
    float rival = 0;
    LOSSD_HD void Merge(const Dots& other) {
      target += other.target;
      rival += other.rival;
    }
  };

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    RowStats result = stats[row];
    const int32_t target = targets[row];
    const bool has_rival = result.rival != kNoColumn;
    const float size = fmaxf(fabsf(result.target_logit), has_rival ? fabsf(result.rival_logit) : 0);
    // A margin above `track_from`, so that a target is not corrected against an equal, untracked
    // rival.
    if (!(size > 1.3f * options.track_from) || result.rest == 0) return;

    // Each logit is left to the rank that has its column.
    const int32_t rival = has_rival ? result.rival - options.first_token : -1;
    const auto here = [&](int32_t col) { return col >= 0 && col < weight.rows; };
    const auto fold = [&](Dots& dots, int first, Pack& of_target, Pack& of_rival) {
      if (first == 0 && here(target)) dots.target += options.bias[0].Get(target);
      if (first == 0 && here(rival)) dots.rival += options.bias[0].Get(rival);
      if (weight.dtype != hidden.dtype) {
        RoundPack(hidden.dtype, of_target);
        RoundPack(hidden.dtype, of_rival);
      }
      if (here(target)) Extend(of_target, first, weight.cols, options.adapter[target]);
      if (here(rival)) Extend(of_rival, first, weight.cols, options.adapter[rival]);
      const Pack x = team.Load(hidden[row], first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        dots.target += x[i] * of_target[i];
        dots.rival += x[i] * of_rival[i];
      }
    };
    const Dots dots = team.template Reduce<Dots>(hidden.cols, here(target) ? weight[target] : Row{},
                                                 here(rival) ? weight[rival] : Row{}, fold);
    if (!team.leader()) return;
    float exact[] = {ClampMasked(dots.target), ClampMasked(dots.rival)};
    options.ForRow(row).transform.Apply(exact);
    const float gain =
        (exact[0] - result.target_logit) - (has_rival ? exact[1] - result.rival_logit : 0);
    if (!(fabsf(gain) < 1)) return;  // Logits so large that fp32 itself has no digits to offer.

    // The target's odds grow by e^gain, and every other p shrinks by one factor.
    const float growth = expf(result.logp) * expm1f(gain);
    result.logp = result.rest < 0.5f ? log1pf(-result.rest / (1 + growth))
                                     : result.logp + (gain - log1pf(growth));
    result.rest /= 1 + growth;
    result.top_prob /= 1 + growth;
    stats[row] = result;
  }
};

}  // namespace lossd
