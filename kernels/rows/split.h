// Writes fp32 numbers as sums of bf16 terms. split_gemm.h says what for.
#pragma once

#include "kernels/rows/team.h"

namespace lossd {

// x = t0 + t1 + t2, where each term is what the earlier ones leave, rounded to bf16. `out` gets
// `count` copies of `in`, each holding one of the terms. They lie `step` apart, along the rows or
// the columns, with zeros between them.
struct SplitRows {
  static constexpr int kMostCopies = 6;

  Matrix in;
  Matrix out;
  bool along_rows;
  int64_t step;  // a multiple of kPack
  int count;
  int terms[kMostCopies];  // of each copy: 0, 1 or 2

  int64_t rows() const { return along_rows ? step : in.rows; }
  LOSSD_HD int64_t width() const { return along_rows ? in.cols : step; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    team.Visit(width(), row < in.rows ? in[row] : Row{}, Row{},
               [&](int first, Pack& rest, Pack& /*unused*/) {
                 for (int term = 0; term < 3; ++term) {
                   Pack rounded = rest;
                   RoundPack(DType::kBF16, rounded);
                   for (int copy = 0; copy < count; ++copy) {
                     if (terms[copy] != term) continue;
                     team.Store(
                         along_rows ? out[copy * step + row] : out.Cols(copy * step, step)[row],
                         first, rounded);
                   }
                   LOSSD_UNROLL
                   for (int i = 0; i < kPack; ++i) rest[i] -= rounded[i];
                 }
               });
  }
};

// Sets `found` to 1 if any number of an fp32 matrix is not a bf16 value.
struct FindLowBits {
  Matrix in;
  int32_t* found;

  int64_t rows() const { return in.rows; }
  int64_t width() const { return in.cols; }

  struct Bits {
    uint32_t any = 0;
    LOSSD_HD void Merge(const Bits& other) { any |= other.any; }
  };

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const auto fold = [](Bits& bits, int /*first*/, Pack& x, Pack& /*unused*/) {
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) bits.any |= BitCast<uint32_t>(x[i]) & 0xffff;
    };
    const Bits bits = team.template Reduce<Bits>(in.cols, in[row], Row{}, fold);
    if (team.leader() && bits.any != 0) *found = 1;
  }
};

}  // namespace lossd
