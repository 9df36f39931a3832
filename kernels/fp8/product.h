// Joins the tail's GEMM with the product of the exact entries, so that the sum is rounded once.
#pragma once

#include "kernels/fp8/operand.h"
#include "kernels/fp8/tail.h"
#include "kernels/sparse/kernels.h"

namespace lossd {

// The tail's part of a gradient, line by line:
//   unit * factors[line] * (gemm[line] / gemm_scale * scales + its tail's sum * means) / kTailScale
//     + earlier[line]
struct TailProduct {
  Matrix gemm;       // [lines, features]
  float gemm_scale;  // see Fp8Gemm
  FeatureScales features;
  float unit;
  const float* factors;     // [lines], or null for ones
  const RowTally* tallies;  // [lines], or null if the means are 0
  Matrix earlier;           // fp32, or absent; may be the output

  // `products` is that pack of `gemm`.
  template <class Team>
  LOSSD_HD void AddTo(Pack& sums, int64_t line, int first, const Pack& products) const {
    const auto load = [first](Row row) {
      row.dtype = DType::kF32;  // as a constant
      return Team::Load(row, first);
    };
    const Pack scales = load(features.scales[0]);
    const Pack means = tallies != nullptr ? load(features.means[0]) : Pack{};
    const Pack before = load(earlier[line]);
    const float factor = factors != nullptr ? unit * factors[line] : unit;
    const float shares = tallies != nullptr ? tallies[line].tail.shares / kTailScale : 0;
    const float to_shares = 1 / (gemm_scale * kTailScale);
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) {
      sums[i] += factor * (products[i] * to_shares * scales[i] + shares * means[i]) + before[i];
    }
  }
};

// A SparseProduct whose sums also get the tail's part.
struct ProductWithTail : SparseProduct {
  TailProduct tail;
};

}  // namespace lossd
