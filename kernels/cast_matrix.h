// A head's weight in the type that it is multiplied in, which under autocast is not its own.
#pragma once

#include <algorithm>

#include "kernels/arrays.h"
#include "kernels/rows/combine.h"

namespace lossd {

// If the types differ, rows are cast on first use: all at once if `slice_rows` allows, and else a
// slice at a time, each replacing the last.
class CastMatrix {
 public:
  CastMatrix(Backend& backend, const Matrix& matrix, DType type, int64_t slice_rows)
      : stored(matrix),
        dtype(type),
        rows(matrix.rows),
        cols(matrix.cols),
        backend_(backend),
        slice_rows_(type == matrix.dtype ? rows : std::min(slice_rows, rows)) {}

  bool casts() const { return dtype != stored.dtype; }
  // For a kernel that reads `stored`, and is to see what the GEMMs do: see Term::rounding.
  DType rounding() const { return casts() ? dtype : DType::kF32; }
  bool sliced() const { return slice_rows_ < rows; }
  int64_t slice_rows() const { return slice_rows_; }

  // Valid until the next call. More than slice_rows() take as much more memory.
  Matrix Rows(int64_t first, int64_t count) const {
    if (!casts()) return stored.Rows(first, count);
    if (first < cast_first_ || first + count > cast_first_ + cast_.rows) {
      cast_first_ = sliced() ? first : 0;
      cast_ = {};  // before the next is taken, so that there are never two
      cast_ = Scratch(backend_, dtype, sliced() ? count : rows, cols);
      backend_.Run(CombineRows{cast_.rows, cast_, nullptr, {stored.Rows(cast_first_, cast_.rows)}});
    }
    return cast_.Rows(first - cast_first_, count);
  }
  Matrix Whole() const { return Rows(0, rows); }

  // Calls function(slice, its first row less `first`) over `count` rows.
  template <class Function>
  void ForEachSlice(int64_t first, int64_t count, Function function) const {
    for (int64_t done = 0; done < count; done += slice_rows_) {
      function(Rows(first + done, std::min(slice_rows_, count - done)), done);
    }
  }

  const Matrix stored;
  const DType dtype;
  const int64_t rows;
  const int64_t cols;

 private:
  Backend& backend_;
  const int64_t slice_rows_;
  mutable Scratch cast_;
  mutable int64_t cast_first_ = 0;
};

}  // namespace lossd
