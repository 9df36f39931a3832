// Reduces rows of logits to their statistics.
#pragma once

#include "kernels/rows/team.h"

namespace lossd {

// What turns a model's products into logits, over the columns in hand.
struct LogitOptions {
  Matrix bias;  // [1, cols] fp32, or absent
  Transform transform;
  Matrix class_weights = {};  // [1, cols] fp32, or absent
  bool extras = false;        // whether logit_sum and argmax are needed

  LogitOptions Cols(int64_t first, int64_t count) const {
    return {bias.Cols(first, count), transform, class_weights.Cols(first, count), extras};
  }
};

template <class Team>
LOSSD_HD RowStats ScoreRow(Team& team, const Row& products, const LogitOptions& options,
                           int32_t target) {
  const auto fold = [&](Partial& sums, int first, Pack& z, Pack& bias) {
    ToLogits(z, bias, options.transform);
    if (options.extras) {
      FillTail(z, first, products.cols, 0);
      const Pack weights = LoadClassWeights(team, options.class_weights[0], first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) sums.logit_sum += weights[i] * z[i];
    }
    FillTail(z, first, products.cols, kMasked);
    sums.target += Exchange(z, first, target, kMasked);
    if (const float max = MaxOf(z); max > sums.max) {
      sums.Raise(max);
      if (options.extras) {
        LOSSD_UNROLL
        for (int i = kPack - 1; i >= 0; --i) sums.argmax = z[i] == max ? first + i : sums.argmax;
      }
    }
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) sums.Add(z[i]);
  };
  return Finish(team.template Reduce<Partial>(products.cols, products, options.bias[0], fold),
                target, options.transform);
}

// Scores whole rows, and keeps kHeadroom * p * slope if asked to. The kept matrix's
// entry for the target is left for SetTargets.
struct ScoreLogits {
  static constexpr int kPasses = 2;

  Matrix products;  // [rows, V] fp32
  LogitOptions options;
  const int32_t* targets;  // [rows]
  RowStats* stats;         // [rows], out
  Matrix kept;             // [rows, V], out, or absent; may be `products` itself

  int64_t rows() const { return products.rows; }
  int64_t width() const { return products.cols; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    RowStats result = ScoreRow(team, products[row], options, targets[row]);
    const float factor = kHeadroom * result.top_prob;
    result.kept_scale = 1 / factor;
    if (team.leader()) stats[row] = result;
    if (!kept) return;
    team.Visit(products.cols, products[row], options.bias[0], [&](int first, Pack& z, Pack& bias) {
      ToLogits(z, bias, options.transform);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        z[i] = factor * FastExp(z[i] - result.top) * options.transform.Slope(z[i]);
      }
      team.Store(kept[row], first, z);
    });
  }
};

}  // namespace lossd
