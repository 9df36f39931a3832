// Turns a row's picks into entries of the gradient of its logits.
#pragma once

#include "kernels/rows/score.h"
#include "kernels/sparse/draw.h"

namespace lossd {

// A sparse matrix, as three arrays side by side.
struct Entries {
  int64_t count;
  int32_t* rows;
  int32_t* columns;
  float* values;
};

struct PickedRow {
  const Pick* picks;
  int32_t count;
  int32_t source;  // its row of the hidden states
  int32_t first;   // where its entries go: the target's if this rank has it, then the picks'
  float size;      // e^(z - top) * slope of a share of 1
  Coefficients k;  // `c` must be 0

  LOSSD_HD int32_t entries() const { return count + (k.target >= 0 ? 1 : 0); }
};

// Unbiased estimates, in units squared.
struct Variances {
  double plain = 0;      // the sum of all entries' variances
  double by_hidden = 0;  // each times the squared norm of its row's hidden state
};

struct WeighPicks {
  int64_t count;
  const PickedRow* rows;
  Matrix hidden;
  Matrix weight;
  LogitOptions options;
  Entries out;
  int32_t* tokens;  // out, or null: the columns, counted from the start of the vocabulary
  float unit;
  Variances* variances;  // added to

  // The entropy's gradient needs z, which a 16-bit share gives well enough only for unlikely
  // tokens, and no share at all once a softcap's slope is in it.
  LOSSD_HD bool NeedsProduct(const PickedRow& row, const Pick& pick) const {
    const bool coarse = weight.dtype != DType::kF32 && pick.share * row.size > 0x1p-6f;
    return row.k.b != 0 && (options.transform.capped() || coarse);
  }

  // `product` is the hidden state's with the pick's row of the weight, if that is needed.
  LOSSD_HD float ValueOf(const PickedRow& row, const Pick& pick, float product) const {
    float gap = row.k.b != 0 ? logf(pick.share) + logf(row.size) : 0;
    if (NeedsProduct(row, pick)) {
      float z[] = {ClampMasked(product + options.bias[0].Get(pick.column))};
      options.transform.Apply(z);
      // This product is summed in another order than scoring's was. A huge scale magnifies that
      // until the share is the better witness, which shows when the two differ by more than the
      // share's rounding.
      const float rounding = weight.dtype == DType::kF32 ? 0x1p-14f : 0x1p-7f;
      const float of_product = fminf(z[0] - row.k.top, 0);
      const float of_share = gap - logf(options.transform.Slope(z[0]));
      const bool agree = !(fabsf(of_product - of_share) > rounding) || of_share > rounding;
      gap = agree ? of_product : of_share > -rounding ? 0 : of_share;
    }
    return fmaxf(pick.share, 1) * row.size * (row.k.a + row.k.b * gap);
  }

  LOSSD_HD float VarianceOf(const Pick& pick, float value) const {
    return pick.share < 1 ? (value / unit) * (value / unit) * (1 - pick.share) : 0;
  }

  LOSSD_HD void Put(const PickedRow& row, int index, int32_t column, float value) const {
    const int64_t at = row.first + index;
    out.rows[at] = row.source;
    out.columns[at] = column;
    out.values[at] = value;
    if (tokens != nullptr) tokens[at] = options.first_token + column;
  }
};

}  // namespace lossd
