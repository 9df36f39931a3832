#include "engine/plans/fp8/kept_tail.h"

#include <algorithm>

#include "engine/planner/planner.h"

namespace lossd {

KeptTail::KeptTail(Backend& backend, int64_t rows, int64_t cols, const Tensor* weight_gradient) {
  if (weight_gradient != nullptr) {
    weight_gradient_ = Allocated(backend, *weight_gradient);
    const TailLines lines =
        LinesInGradient(rows, weight_gradient->held().rows, weight_gradient->held_bytes());
    first_ = {static_cast<uint8_t*>(weight_gradient_->data), std::min(cols, lines.count), rows,
              lines.stride};
  }
  if (cols > first_.rows) second_ = Fp8Scratch(backend, cols - first_.rows, rows);
}

void KeptTail::ForEachSlice(RowRange cols, int64_t step,
                            const std::function<void(const Fp8Matrix&, int64_t)>& function) const {
  const auto walk = [&](const Fp8Matrix& part, int64_t first_col) {
    const int64_t end = std::min(cols.end, first_col + part.rows);
    for (int64_t col = std::max(cols.begin, first_col); col < end; col += step) {
      function(part.Rows(col - first_col, std::min(step, end - col)), col);
    }
  };
  walk(first_, 0);
  walk(second_, first_.rows);
}

}  // namespace lossd
