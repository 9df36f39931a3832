// Gathers, scatters, scales, converts and adds rows.
#pragma once

#include "kernels/rows/team.h"

namespace lossd {

// Row i of a term is scale * *common * scales[i] * source[rows[i]].
struct Term {
  Matrix source;
  const int32_t* rows = nullptr;  // null: i itself. A negative entry gives zeros.
  const float* scales = nullptr;  // null: ones
  float scale = 1;
  DType rounding = DType::kF32;   // `source` is read as if it had been cast to this
  const float* common = nullptr;  // one number on the device, which the host need not wait for

  LOSSD_HD Row row(int64_t i) const {
    const int64_t index = rows != nullptr ? rows[i] : i;
    return index < 0 ? Row{} : source[index];
  }
  LOSSD_HD float factor(int64_t i) const {
    const float all = common != nullptr ? scale * *common : scale;
    return scales != nullptr ? all * scales[i] : all;
  }
};

// out[out_rows[i]] = first(i) + second(i) for i < count, summed in fp32 and rounded once.
// No output row may be named twice, or be another i's input.
struct CombineRows {
  int64_t count;
  Matrix out;
  const int32_t* out_rows;  // null: i itself
  Term first;
  Term second = {};

  int64_t rows() const { return count; }
  int64_t width() const { return out.cols; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t i) const {
    const Row target = out[out_rows != nullptr ? out_rows[i] : i];
    const Row a = first.row(i);
    const Row b = second.row(i);
    const float of_a = a.data != nullptr ? first.factor(i) : 0;
    const float of_b = b.data != nullptr ? second.factor(i) : 0;
    team.Visit(target.cols, a, b, [&](int col, Pack& x, Pack& y) {
      RoundPack(first.rounding, x);
      RoundPack(second.rounding, y);
      LOSSD_UNROLL
      for (int k = 0; k < kPack; ++k) x[k] = of_a * x[k] + of_b * y[k];
      team.Store(target, col, x);
    });
  }
};

}  // namespace lossd
