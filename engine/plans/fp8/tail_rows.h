// Consecutive rows whose gradient is being split, tile by tile, into picks and a tail.
#pragma once

#include "engine/plans/fp8/operands.h"
#include "kernels/fp8/product.h"

namespace lossd {

// Where Split puts a tile's tail. One may be absent.
struct TailLayouts {
  Fp8Matrix by_row = {};    // for the hidden gradient
  Fp8Matrix by_token = {};  // its transpose, for the head's
};

// Entries, row after row.
struct Listed {
  DeviceArray<int32_t> starts;
  DeviceArray<int32_t> rows;
  DeviceArray<int32_t> columns;
  DeviceArray<float> values;
  Entries entries;
};

// Holds what is left of each tile once its tail is gone: the picks, the tallies, and the tail's
// product with the weight. It holds no reference to a pass, and so may be kept for Backward.
class TailRows {
 public:
  // `fraction` is that of SplitTail.
  TailRows(Backend& backend, RowRange range, float fraction, int64_t slots);

  // `tile` has the rows from `first_row` on, counted as `range` is. See SplitTail for `stats`.
  void Split(const BoundModel& model, const OperandScales& weight, const Matrix& tile,
             const RowStats* stats, int64_t first_row, int64_t first_col, const TailLayouts& out);
  // Adds to the rows' products. `weight` is the tail's slice, and a row's first has `first_col` 0.
  void Multiply(const BoundModel& model, const Fp8Matrix& tail, const Fp8Matrix& weight,
                int64_t first_row, int64_t first_col);

  // Both wait for `stream`, which must stand behind the latest Split.
  std::vector<int32_t> Counts(Backend& stream) const;
  std::vector<RowTally> Tallies(Backend& stream) const;
  // Brings the counts to the host without waiting. `stream` is as above.
  void FetchCounts(Backend& stream);

  // See ListPicks.
  Listed List(Backend& backend, const ListedRow* rows, const std::vector<int32_t>& starts,
              RowRange cols) const;
  // Both of these need all columns to have been multiplied.
  // out[out_rows[i]] = `exact`'s row i times the weight + unit * factors[i] * the row's product.
  void AddProducts(const BoundModel& model, const OperandScales& weight, const Listed& exact,
                   float unit, const float* factors, const Matrix& out,
                   const int32_t* out_rows) const;
  // [rows, H] fp32: each row's picks and tail times the weight, which is its hidden gradient less
  // its target's term, over its factor. Uses up the products, and waits for FetchCounts.
  Scratch SumOffTarget(const BoundModel& model, const OperandScales& weight);

  RowRange range() const { return range_; }
  int32_t slots() const { return slots_; }

 private:
  // A row's shares add up to at most 1 / fraction, so this keeps any product within half of fp16's
  // range. Its rounding is then a hundred times less than the noise of the 8 bits, as the weight is
  // centred and its terms do not pile up on one side.
  float gemm_scale() const { return fraction_ * 0x1p-9f; }

  RowRange range_;
  float fraction_;
  int32_t slots_;
  DeviceArray<Pick> picks_;
  DeviceArray<int32_t> counts_;
  DeviceArray<RowTally> tallies_;
  Scratch products_;  // [rows, H] fp16, from the first Multiply on
  std::shared_ptr<std::vector<int32_t>> fetched_counts_;  // once `fetched_` has passed
  std::shared_ptr<const Event> fetched_;
};

}  // namespace lossd
