// The kernels of a sampled backward pass. cpu/sparse.cc and cuda/sparse/ implement them.
#pragma once

#include "kernels/sparse/draw.h"
#include "kernels/sparse/weigh.h"

namespace lossd {

// Entries grouped into lines: the rows of a sparse matrix, or its columns.
struct Lines {
  int64_t count;
  int64_t entries;
  int32_t* starts;  // [count + 1]
  int32_t* indices;
  float* values;
};

// A line for each column, whose indices are the entries' rows, in their order.
struct SortByColumn {
  Entries in;
  Lines out;
};

// The sum over each line of value * source[index], in fp32 and in a fixed order.
struct SparseProduct {
  Lines lines;
  Matrix source;
  Matrix out;                         // or absent
  const int32_t* out_rows = nullptr;  // by line; null: the line's own number
  double* square = nullptr;           // if set, gains the squared norm of the sums over `unit`
  float unit = 1;
  DType rounding = DType::kF32;  // `source` is read as if it had been cast to this
};

// Adds the squared norm of a matrix over `unit`.
struct AddSquare {
  Matrix in;
  float unit;
  double* square;
};

}  // namespace lossd
