// The first columns of all rows' tail, from Forward until Backward has multiplied them.
#pragma once

#include "engine/plans/fp8/operands.h"

namespace lossd {

// It is kept transposed, with a line for each token. The first lines may lie in the memory of the
// weight gradient. They are no shorter than its rows, so if those are written in order, each
// overwrites only lines of its own and of earlier tokens.
class KeptTail {
 public:
  // `weight_gradient` has no memory yet, or is null if it is not to be used.
  KeptTail(Backend& backend, int64_t rows, int64_t cols, const Tensor* weight_gradient);

  int64_t cols() const { return first_.rows + second_.rows; }
  const std::optional<Tensor>& weight_gradient() const { return weight_gradient_; }

  // Calls function(lines, their first column) for `cols` in order, with at most `step` at a time.
  void ForEachSlice(RowRange cols, int64_t step,
                    const std::function<void(const Fp8Matrix&, int64_t)>& function) const;

 private:
  std::optional<Tensor> weight_gradient_;
  Fp8Matrix first_;
  Fp8Scratch second_;
};

}  // namespace lossd
