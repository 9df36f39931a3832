// The two GEMMs that turn a kept matrix into the gradients of the hidden states and the head.
#pragma once

#include "engine/planner/planner.h"
#include "engine/plans/sinks.h"

namespace lossd {

// kept * weight, in fp32, over the columns that `kept` has.
void MultiplyByWeight(const BoundModel& model, const Kept& kept, const Matrix& out);

// Uses up a kept matrix, in this order: HiddenSums for any rows, then HeadGradients for each part.
class KeptGemms {
 public:
  // `kept` has the rows of `range`, as Scorer::Score left them. `early` is absent, or holds what
  // MultiplyByWeight gave for its first rows. The selection must not be empty. Its rows are brought
  // together in both matrices, which changes their order.
  KeptGemms(Scorer& scorer, Selection selection, RowRange range, const Kept& kept,
            const Matrix& early, int64_t redo_rows);

  // The row of the kept matrix where selection() now begins, and how many rows from there on
  // `early` still serves.
  int64_t begin() const { return begin_; }
  int64_t early_rows() const { return early_rows_; }
  const Selection& selection() const { return selection_; }
  // The rows that had to be recomputed.
  int64_t redone_rows() const { return selection_.size() - served_; }

  // M * weight for the selection's rows from `first` on. Unless the matrix must be rewritten, this
  // needs no factors, so a first call gives a GPU work while the host prepares them.
  void HiddenSums(int64_t first, const Matrix& sums);
  const Factors& factors();

  // Each sink is absent, or has the columns of the part that begins at `first_col`.
  void HeadGradients(int64_t first_col, const Matrix& weight, const SmallSinks& small,
                     bool accumulate);

 private:
  void PrepareHeadGradients(bool for_weight, bool for_adapter);

  Scorer& scorer_;
  const BoundModel& model_;
  Selection selection_;
  Kept m_;
  int64_t redo_rows_;
  bool rewrites_;
  int64_t begin_ = 0;
  int64_t early_rows_ = 0;
  int64_t served_ = 0;
  std::optional<Factors> factors_;

  // G = unit_ * scales_ * M, once PrepareHeadGradients has run.
  float unit_ = 0;
  DeviceArray<float> scales_;  // null if all are 1
  std::optional<RowView> hidden_;
  Scratch scaled_hidden_;  // the weight's columns, unless all scales are 1
  Scratch scaled_adapter_hidden_;
};

// Both GEMMs for a kept matrix that has all columns. The arguments are as above, and the hidden
// gradient is formed `block_rows` at a time. With `late_weight`, that is asked for the weight
// gradient once `early` has been freed. Returns the rows that had to be recomputed.
int64_t MultiplyKept(Scorer& scorer, Selection selection, RowRange range, const Matrix& kept,
                     int64_t block_rows, int64_t redo_rows, const Sinks& sinks, Scratch early,
                     const std::function<Matrix()>& late_weight = nullptr);

}  // namespace lossd
