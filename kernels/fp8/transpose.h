// FP8 tensor cores read both operands along the depth of the product, so each operand of a gradient
// GEMM but one must be transposed. A thread does that to a small block, in its registers.
#pragma once

#include "kernels/fp8/operand.h"

namespace lossd {

// Nibble i of `places` names the one of the eight bytes that becomes byte i.
LOSSD_HD uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t places) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, places);
#else
  const uint64_t all = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (all >> 8 * (places >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
#endif
}

// The columns of the four by four bytes whose rows are given.
LOSSD_HD SixteenBytes Transposed(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t left[] = {PickBytes(a, b, 0x5140), PickBytes(c, d, 0x5140)};
  const uint32_t right[] = {PickBytes(a, b, 0x7362), PickBytes(c, d, 0x7362)};
  return {{PickBytes(left[0], left[1], 0x5410), PickBytes(left[0], left[1], 0x7632),
           PickBytes(right[0], right[1], 0x5410), PickBytes(right[0], right[1], 0x7632)}};
}

// Deals the blocks of a matrix to items. A warp gets 8 down by 4 across, so that it reads runs of
// 64 bytes and writes runs of 128.
struct BlockGrid {
  int64_t tall;
  int64_t wide;

  LOSSD_HD int64_t items() const { return RoundUp(tall, 8) * RoundUp(wide, 4); }
  // A GPU divides 64-bit numbers slowly, and warps are few enough for 32 bits.
  LOSSD_HD uint32_t WarpsAcross() const { return CeilDiv(wide, 4); }
  LOSSD_HD int64_t Down(int64_t item) const {
    return int64_t{static_cast<uint32_t>(item >> 5) / WarpsAcross()} * 8 + (item >> 2 & 7);
  }
  LOSSD_HD int64_t Across(int64_t item) const {
    return int64_t{static_cast<uint32_t>(item >> 5) % WarpsAcross()} * 4 + (item & 3);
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

  bool usual() const { return IsUsualBf16(in); }

  // A value that is not finite gives any byte, but then its feature's scale is not finite either.
  template <class Team>
  LOSSD_HD void Run(int64_t item) const {
    if (!grid().Has(item)) return;
    const int64_t top = grid().Down(item) * kFp8Alignment;
    const int first = grid().Across(item) * kPack;
    LOSSD_UNROLL
    for (int k = 0; k < kFp8Alignment; ++k) {
      PrefetchTerm<Team>(in, top + k < out.cols ? top + k : top, first);
    }
    const Pack means = Team::Load(features.means[0], first);
    const Pack inverses = Team::Load(features.inverses[0], first);
    SixteenBytes columns[kPack];
    LOSSD_UNROLL
    for (int word = 0; word < 4; ++word) {
      Pack scaled[4];
      uint64_t dither[4];
      LOSSD_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int64_t row = top + 4 * word + k;
        scaled[k] = LoadTerm<Team>(in, row < out.cols ? row : top, first);
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) {
          scaled[k][i] = row < out.cols ? (scaled[k][i] - means[i]) * inverses[i] : 0;
        }
        dither[k] = DitherAt(key, first_row + row, first);
      }
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        columns[i].words[word] = E4M3::Encode(scaled[0][i], scaled[1][i], scaled[2][i],
                                              scaled[3][i], dither[i / 2] >> i % 2 * 32);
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
    for (int word = 0; word < 4; ++word) {
      SixteenBytes columns[4];
      LOSSD_UNROLL
      for (int quad = 0; quad < 4; ++quad) {
        const SixteenBytes* four = rows + 4 * quad;
        const SixteenBytes block = Transposed(four[0].words[word], four[1].words[word],
                                              four[2].words[word], four[3].words[word]);
        LOSSD_UNROLL
        for (int i = 0; i < 4; ++i) columns[i].words[quad] = block.words[i];
      }
      LOSSD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t col = first + 4 * word + i;
        if (col < out.rows) out.At<SixteenBytes>(col, top) = columns[i];
      }
    }
  }
};

}  // namespace lossd
