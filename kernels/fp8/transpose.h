// FP8 tensor cores read both operands along the depth of the product, so each operand of a gradient
// GEMM but one must be transposed. A thread does that to a small block, in its registers.
#pragma once

#include "kernels/fp8/operand.h"

namespace lossd {

struct alignas(kFp8Alignment) SixteenBytes {
  uint32_t words[4];

  // Into a byte that is still 0.
  LOSSD_HD void Put(int index, uint32_t byte) { words[index / 4] |= byte << index % 4 * 8; }
  LOSSD_HD uint32_t Get(int index) const { return words[index / 4] >> index % 4 * 8 & 0xff; }
};

// Deals the blocks of a matrix to items. A warp gets 8 down by 4 across, so that it reads runs of
// 64 bytes and writes runs of 128.
struct BlockGrid {
  int64_t tall;
  int64_t wide;

  LOSSD_HD int64_t items() const { return RoundUp(tall, 8) * RoundUp(wide, 4); }
  LOSSD_HD int64_t Down(int64_t item) const {
    return item / 32 / CeilDiv(wide, 4) * 8 + item / 4 % 8;
  }
  LOSSD_HD int64_t Across(int64_t item) const {
    return item / 32 % CeilDiv(wide, 4) * 4 + item % 4;
  }
  LOSSD_HD bool Has(int64_t item) const { return Down(item) < tall && Across(item) < wide; }
};

// out = in^T, in e4m3. A block is 16 rows of one pack.
struct QuantiseTransposed {
  Term in;
  FeatureScales features;
  uint64_t key;       // of the dither
  int64_t first_row;  // of `in`, likewise
  Fp8Matrix out;      // [features rounded up to kFp8Alignment, rows]

  LOSSD_HD BlockGrid grid() const { return {out.depth() / kFp8Alignment, out.rows / kPack}; }
  LOSSD_HD int64_t items() const { return grid().items(); }

  template <class Team>
  LOSSD_HD void Run(int64_t item) const {
    if (!grid().Has(item)) return;
    const int64_t top = grid().Down(item) * kFp8Alignment;
    const int first = grid().Across(item) * kPack;
    const Pack means = Team::Load(features.means[0], first);
    const Pack inverses = Team::Load(features.inverses[0], first);
    SixteenBytes columns[kPack] = {};
    LOSSD_UNROLL
    for (int row = 0; row < kFp8Alignment; ++row) {
      if (top + row >= out.cols) continue;
      const Pack values = LoadTerm<Team>(in, top + row, first);
      const uint64_t dither = DitherAt(key, first_row + top + row, first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        // A NaN becomes a number here, but its feature's scale is NaN.
        const float scaled = (values[i] - means[i]) * inverses[i];
        const float low = scaled < kLargestE4M3 ? scaled : kLargestE4M3;
        columns[i].Put(row,
                       E4M3::Encode(low > -kLargestE4M3 ? low : -kLargestE4M3, dither >> 8 * i));
      }
    }
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) out.At<SixteenBytes>(first + i, top) = columns[i];
  }
};

// out = in^T. A block is 16 by 16.
struct TransposeBytes {
  Fp8Matrix in;
  Fp8Matrix out;

  LOSSD_HD BlockGrid grid() const {
    return {out.depth() / kFp8Alignment, in.depth() / kFp8Alignment};
  }
  LOSSD_HD int64_t items() const { return grid().items(); }

  template <class Team>
  LOSSD_HD void Run(int64_t item) const {
    if (!grid().Has(item)) return;
    const int64_t top = grid().Down(item) * kFp8Alignment;
    const int64_t first = grid().Across(item) * kFp8Alignment;
    SixteenBytes rows[kFp8Alignment];
    LOSSD_UNROLL
    for (int row = 0; row < kFp8Alignment; ++row) {
      rows[row] = top + row < in.rows ? in.At<SixteenBytes>(top + row, first) : SixteenBytes{};
    }
    LOSSD_UNROLL
    for (int col = 0; col < kFp8Alignment; ++col) {
      SixteenBytes column{};
      LOSSD_UNROLL
      for (int row = 0; row < kFp8Alignment; ++row) column.Put(row, rows[row].Get(col));
      if (first + col < out.rows) out.At<SixteenBytes>(first + col, top) = column;
    }
  }
};

}  // namespace lossd
