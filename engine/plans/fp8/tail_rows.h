// Consecutive rows whose gradient is being split, tile by tile, into picks and a tail.
#pragma once

#include "engine/plans/fp8/operands.h"
#include "kernels/fp8/tail.h"

namespace lossd {

// Holds what is left of each tile once its tail is gone: the picks, the tallies, and the tail's
// product with the weight. It holds no reference to a pass, and so may be kept for Backward.
class TailRows {
 public:
  // `fraction` is that of SplitTail. With `for_hidden`, Multiply may be called.
  TailRows(const BoundModel& model, RowRange range, float fraction, int64_t slots, bool for_hidden);

  // `tile` has the rows from `first_row` on, counted as `range` is. See SplitTail for `stats`.
  void Split(const BoundModel& model, const OperandScales& weight, const Matrix& tile,
             const RowStats* stats, int64_t first_row, int64_t first_col, const Fp8Matrix& tail);
  // Adds to the rows' products. `weight` is the tail's slice, and a row's first has `first_col` 0.
  void Multiply(Backend& backend, const Fp8Matrix& tail, const Fp8Matrix& weight, int64_t first_row,
                int64_t first_col);

  // Waits for `stream`, which must stand behind the latest Split.
  std::vector<RowTally> Tallies(Backend& stream) const;

  RowRange range() const { return range_; }
  int32_t slots() const { return slots_; }
  const Pick* picks() const { return picks_.data(); }
  const RowTally* tallies() const { return tallies_.data(); }
  const Matrix& products() const { return products_; }

 private:
  RowRange range_;
  float fraction_;
  int32_t slots_;
  DeviceArray<Pick> picks_;
  DeviceArray<RowTally> tallies_;
  Scratch products_;  // [rows, H] fp32
};

}  // namespace lossd
