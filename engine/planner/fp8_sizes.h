// The memory that the FP8 plan takes for a row, and for a column of a slice.
#pragma once

#include "engine/entries.h"
#include "engine/planner/sizes.h"
#include "kernels/fp8/tail.h"
#include "lossd/v1/step.pb.h"

namespace lossd {

inline constexpr int64_t kFp8Line = Fp8Matrix::StrideFor(1);

// A row of a real model has a tenth of the picks that it could have. Room is set aside for an
// eighth.
inline int64_t UsualEntries(int64_t slots) { return slots / 8 + 1; }

inline int64_t PicksPerRow(int64_t slots) {
  return slots * sizeof(Pick) + sizeof(int32_t) + sizeof(RowTally);
}

// What a row holds from its first tile until its hidden gradient has been written: its picks, those
// as entries, and its fp16 product.
inline int64_t HeldPerRow(const Problem& p, int64_t slots) {
  return PicksPerRow(slots) + UsualEntries(slots) * kEntryBytes +
         (p.hidden_gradient ? PaddedStride(p.width) * 2 : 0);
}

inline bool TrainsHead(const Problem& p) { return p.weight_gradient || p.small_gradients; }

// The head's gradients also need the row's hidden state in 8 bits, and room to sort its entries.
inline int64_t HeadPerRow(const Problem& p, int64_t slots) {
  constexpr int64_t kSortingBytes = 20;
  return TrainsHead(p) ? RoundUp(p.width, kFp8Alignment) + UsualEntries(slots) * kSortingBytes : 0;
}

// The two GEMMs' memory for a column of the tail. The hidden gradient's has the tail of so many
// rows and the weight in 8 bits. The weight gradient's follows it, and has an fp32 product.
inline int64_t ForHiddenPerCol(const Problem& p, int64_t rows) {
  return p.hidden_gradient ? rows + RoundUp(p.width, kFp8Alignment) : 0;
}
inline int64_t ForWeightPerCol(const Problem& p) { return p.weight_gradient ? SumsPerRow(p) : 0; }

// The widest aligned slice within `most` columns, of which padding may take some. If it can, its
// weight gradient is whole waves.
inline int64_t SliceCols(const Problem& p, int64_t most, const v1::Execution& limits) {
  const int64_t unit = most >= WaveRows(p) ? WaveRows(p) : kFp8Line;
  const int64_t fit = most >= Fp8Matrix::StrideFor(p.vocab)
                          ? RoundUp(p.vocab, kFp8Alignment)
                          : std::max<int64_t>(most, 0) / unit * unit;
  return RoundUp(Capped(fit, limits.max_columns()), kFp8Alignment);
}

}  // namespace lossd
