// Forms the gradient of softmax rows' logits, from fresh products or from a kept matrix.
#pragma once

#include <cfloat>

#include "kernels/rows/score.h"

namespace lossd {

// `k.target` counts from the start of `products`, and may lie outside it.
template <class Team>
LOSSD_HD void DifferentiateRow(Team& team, const Row& products, const LogitOptions& options,
                               const Coefficients& k, const Row& out) {
  team.Visit(products.cols, products, options.bias[0], [&](int first, Pack& z, Pack& bias) {
    options.ToLogits(z, bias);
    Pack gradient;
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const float d = z[i] - k.top;
      const float e = FastExp(d);
      gradient[i] = e * k.a + e * d * k.b;
    }
    if (k.c != 0) {
      const Pack weights = LoadClassWeights(team, options.class_weights[0], first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) gradient[i] += k.c * weights[i];
    }
    if (options.transform.capped()) {
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) gradient[i] *= options.transform.Slope(z[i]);
    }
    Exchange(gradient, first, k.target, k.entry);
    team.Store(out, first, gradient);
  });
}

// The gradient of one tile of logits.
struct DifferentiateLogits {
  Matrix products;  // [rows, cols] fp32: the vocabulary from `first_col` on
  int first_col;
  LogitOptions options;
  const Coefficients* coefficients;  // [rows]
  Matrix out;                        // [rows, cols]; may be `products` itself

  int64_t rows() const { return products.rows; }
  int64_t width() const { return products.cols; }

  bool usual() const {
    return options.usual() && products.InWholePacksOf(DType::kF32) && out.InWholePacksOf(out.dtype);
  }
  LOSSD_HD DifferentiateLogits AsUsual() const {
    DifferentiateLogits known{products, first_col, options.AsUsual(), coefficients, out};
    known.products.dtype = DType::kF32;
    return known;
  }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    Coefficients k = coefficients[row];
    k.target -= first_col;
    DifferentiateRow(team, products[row], options.ForRow(row), k, out[row]);
  }
};

// kept[row, target] = entry.
struct SetTargets {
  Matrix kept;  // the vocabulary from `first_col` on
  int first_col;
  const int32_t* targets;
  const float* entries;

  int64_t rows() const { return kept.rows; }
  static int64_t width() { return 1; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    if (team.leader() && targets[row] >= first_col)
      kept[row].Set(targets[row] - first_col, entries[row]);
  }
};

// Turns a kept matrix into the gradient of the logits, in place. See Coefficients, whose e^d is
// kept_scale * kept here. Under a softcap that includes the slope, so `b` and `c` must be 0.
struct RescaleKept {
  Matrix kept;  // the vocabulary from `first_col` on
  int first_col;
  Matrix class_weights;              // likewise
  const Coefficients* coefficients;  // [rows]
  const float* kept_scales;          // [rows]

  int64_t rows() const { return kept.rows; }
  int64_t width() const { return kept.cols; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const Coefficients k = coefficients[row];
    const float scale = kept_scales[row];
    team.Visit(kept.cols, kept[row], Row{}, [&](int first, Pack& e, Pack& /*unused*/) {
      const Pack weights = LoadClassWeights(team, class_weights[0], first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const float power = scale * e[i];
        const float of_entropy = k.b != 0 ? k.b * FastLog(fmaxf(power, FLT_MIN)) : 0;
        e[i] = power * (k.a + of_entropy) + k.c * weights[i];
      }
      Exchange(e, first, k.target - first_col, k.entry);
      team.Store(kept[row], first, e);
    });
  }
};

// Statistics and gradient of given logits in one launch.
struct CrossEntropyRows {
  Matrix logits;  // [N, V]
  LogitOptions options;
  const int32_t* targets;  // [N]; negative where masked
  const RowGrad* grads;    // [N]
  RowStats* stats;         // [N], out
  Matrix gradient;         // [N, V], out, or absent

  int64_t rows() const { return logits.rows; }
  int64_t width() const { return logits.cols; }
  int64_t reread_bytes() const { return SizeOf(logits.dtype) * width(); }

  bool usual() const {
    return options.plain() && logits.InWholePacksOf(DType::kBF16) &&
           gradient.InWholePacksOf(DType::kBF16);
  }
  LOSSD_HD CrossEntropyRows AsUsual() const {
    CrossEntropyRows known = *this;
    known.options = {};
    known.logits.dtype = known.gradient.dtype = DType::kBF16;
    return known;
  }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const int32_t target = targets[row];
    const Row out = gradient[row];
    if (target < 0) {
      team.Visit(out.cols, Row{}, Row{},
                 [&](int first, Pack& zeros, Pack& /*unused*/) { team.Store(out, first, zeros); });
      if (team.leader()) stats[row] = {};
      return;
    }
    const RowStats result = ScoreRow(team, logits[row], options, target);
    if (team.leader()) {
      stats[row] = result;
      UnmaskTarget(logits[row].Get(target), options.transform, stats[row]);
    }
    if (!gradient) return;
    const float weight = options.class_weights ? options.class_weights[0].Get(target) : 1;
    DifferentiateRow(team, logits[row], options,
                     Differentiate(result, grads[row], target, weight, options.transform), out);
  }
};

}  // namespace lossd
