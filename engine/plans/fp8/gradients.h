// One attempt at a Backward in FP8: all gradients, and an estimate of their error.
#pragma once

#include "engine/entries.h"
#include "engine/plans/fp8/kept_tail.h"
#include "engine/plans/fp8/tail_rows.h"
#include "engine/plans/plan.h"

namespace lossd {

// What Forward has done for the first columns of all rows.
struct SplitColumns {
  TailRows rows;  // Their products with the weight have been added by the time that Run is called.
  int64_t cols;
  std::optional<KeptTail> tail;        // unless only the hidden gradient is wanted
  int64_t slice_cols;                  // of it, to multiply at a time
  std::shared_ptr<const Event> split;  // behind the last Split, and if possible before the products
  Scratch off_target = {};             // TailRows::SumOffTarget, if that has been formed
};

// Row i of the logits' gradient is factor_i * (its tail + its picks), plus its target's entry. Both
// gradients are an FP8 GEMM of the tail plus a sparse product of the rest:
//   dX_i = factor_i * (tail W)_i + (entries W)_i
//   dW   = tail^T (factor * X)   + entries^T X
// The vocabulary is walked in slices, first those that were kept and then those to recompute.
class Fp8Gradients {
 public:
  struct Estimate {
    double noise;     // the worst gradient's relative error from the 8 bits; NaN if it is unknown
    double rounding;  // that from the compute type, which an exact step has too
    int64_t entries;  // exact ones, over all ranks
  };

  // Walks the rows that have a gradient, of which there must be some, or `all_rows`, as it must if
  // any columns were kept. `widest` is the first rank's vocabulary.
  Fp8Gradients(BackwardPass& pass, bool all_rows, const Fp8Sweep& sweep,
               const OperandScales& weight, int64_t widest);

  // Writes all of `pass.gradients`, and waits. All ranks get the same estimate.
  Estimate Run(std::optional<SplitColumns> kept);

  int64_t tiles() const { return tiles_; }
  double flops() const { return flops_; }

 private:
  static constexpr int32_t kNoGradient = -2;

  // Sums of squares, in units squared.
  struct Squares {
    double hidden = 0;
    double weight = 0;
    double bias = 0;
  };

  // Some of the rows, while they are being walked.
  struct Block {
    TailRows rows;
    std::vector<int32_t> listed;  // of each row's picks, for the head's gradients
    // The host reads the device's results behind these, and so need not wait for later GEMMs.
    std::shared_ptr<const Event> split = nullptr;      // the latest
    std::shared_ptr<const Event> quantised = nullptr;  // the hidden states
    // The hidden states in e4m3, if the weight's gradient is wanted.
    std::optional<OperandScales> scales = std::nullopt;
    Fp8Scratch hidden = {};
    Scratch off_target = {};  // as in SplitColumns
  };

  int64_t count() const { return std::ssize(rows_); }
  bool for_head() const { return weight_gradient_ || bias_gradient_; }
  Block Open(TailRows rows, bool for_head) const;
  void WalkAllRows(std::optional<SplitColumns> kept);
  void WalkBlocks();
  // Calls function(its place among `rows_`, its Coefficients) for each row that has a gradient.
  template <class Function>
  void ForEachSelected(Function function) const;
  // Recomputes one slice of a block, and adds it to the gradients that the flags name. Returns the
  // column after it.
  int64_t Recompute(Block& block, RowView& hidden, int64_t first_col, bool for_hidden,
                    bool for_head);
  // Room for the transposed tail of the slice from `first_col` on.
  Fp8Scratch LinesFor(const Fp8Slice& slice, int64_t first_col, int64_t cols, int64_t rows) const;

  // The targets among `cols`, and the picks that have not been listed yet, or with `all` every one.
  // The first counts them, and returns where each row's begin.
  std::vector<int32_t> CountEntries(Block& block, RowRange cols, bool all);
  Listed List(Block& block, RowRange cols, bool all);
  // For one slice of the head's gradients, in this order. `lines` is its tail, transposed.
  Scratch MultiplyLines(const Block& block, const Fp8Matrix& lines);
  void FinishSlice(const Block& block, const Fp8Matrix& lines, const Matrix& products,
                   const Lines& exact, int64_t first_col);
  // Once a block has seen its last slice.
  void FinishHead(Block& block);
  void FinishHidden(Block& block);
  void ScaleOffTarget(const Matrix& sums, const Matrix& out, const int32_t* out_rows) const;
  Estimate Judge();

  BackwardPass& pass_;
  Backend& backend_;
  const BoundModel& model_;
  const Selection& selection_;
  std::vector<int32_t> rows_;  // of the task
  const Fp8Sweep sweep_;
  const OperandScales& weight_;
  const int64_t widest_;
  const std::unique_ptr<Backend> side_;

  float unit_ = 1;  // a power of two that keeps the squares within fp32's range
  // By place among `rows_`.
  std::vector<float> factors_;    // in units
  std::vector<int32_t> targets_;  // as columns; kNoGradient if it has none
  std::vector<float> target_entries_;
  DeviceArray<float> device_factors_;
  DeviceArray<ListedRow> listed_rows_;
  DeviceArray<int32_t> sources_;        // its row of the hidden states, or -1 if it has no gradient
  DeviceArray<Coefficients> of_tiles_;  // scaled as SplitTail wants it; made on first use
  RowOptions options_;

  Matrix weight_gradient_;
  Matrix bias_gradient_;
  Scratch slice_sums_;  // [slice, H] fp32: the gradient from the blocks before

  DeviceArray<Squares> signal_;
  Squares noise_;
  double entry_squares_ = 0;  // of the hidden gradient's rows, targets apart, in units squared
  int64_t entries_ = 0;
  int64_t tiles_ = 0;
  double flops_ = 0;
};

}  // namespace lossd
