// Draws a few entries of each row of probabilities, so that sums over them are unbiased.
//
// An entry's share is its probability over the row's threshold, and it is drawn with a chance of
// min(share, 1). The chances are laid end to end, in any fixed order, after a random offset. An
// entry is drawn if its stretch reaches a whole number, and that number is its slot.
#pragma once

#include "kernels/matrix.h"
#include "kernels/softmax.h"

namespace lossd {

// Chances are in fixed point, so that sums agree in any grouping. 64 of them fit 32 bits.
inline constexpr int kChanceBits = 25;
inline constexpr uint32_t kCertain = 1u << kChanceBits;
inline constexpr int kSegment = 64;

// The threshold of a confident row is lowered to this fraction of all that is off the target.
// Otherwise its gradient would be zero nearly always, and far too large now and then.
inline constexpr float kFewestShares = 16;

LOSSD_HD float ThresholdOf(const RowStats& stats, float threshold) {
  const float lowered = stats.rest / kFewestShares;
  const float chosen = lowered < threshold ? lowered : threshold;
  return chosen > 0x1p-60f ? chosen : 0x1p-60f;
}

// Enough for any row, with room for the rounding of its kept entries.
inline int64_t SlotsFor(int64_t cols, double threshold) {
  return std::fmin(cols, 1.02 * std::fmax(1 / threshold, kFewestShares) + 2);
}

// NaN has no chance. Its row's gradient is NaN through the target's term.
LOSSD_HD uint32_t ChanceOf(float share) {
#ifdef __CUDA_ARCH__
  return __float2uint_rn(__saturatef(share) * kCertain);
#else
  const float chance = share > 0 ? (share < 1 ? share : 1) : 0;
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): never negative, and lround does not vectorise.
  return static_cast<int32_t>(chance * kCertain + 0.5f);
#endif
}

// Folds a number into a key, through SplitMix64's finaliser.
LOSSD_HD uint64_t Stir(uint64_t key, uint64_t number) {
  uint64_t x = key + (number + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

struct alignas(8) Pick {
  int32_t column;
  float share;
};

struct Tally {
  int32_t count;
  // The most that any offset gives. Decisions read this, as one that depended on the draw would
  // bias the gradient.
  int32_t most;
};

struct DrawPicks {
  Matrix kept;            // as scoring left it, in a Scratch
  const RowStats* stats;  // [rows]
  float threshold;
  uint64_t key;
  int64_t first_row;  // in the step, so that chunks do not change the offsets
  int32_t slots;
  Pick* picks;     // [rows, slots], out; any beyond the slots are left out
  Tally* tallies;  // [rows], out

  // Turns a kept entry into its share.
  LOSSD_HD float Scale(int64_t row) const {
    return stats[row].top_prob * stats[row].kept_scale / ThresholdOf(stats[row], threshold);
  }
  LOSSD_HD uint64_t Offset(int64_t row) const {
    return Stir(key, first_row + row) >> (64 - kChanceBits);
  }

  LOSSD_HD static bool Reaches(uint64_t position, uint32_t chances) {
    return (static_cast<uint32_t>(position) & (kCertain - 1)) + chances >= kCertain;
  }

  // Takes the columns from `first` on, which begin at `position`, and moves that past them.
  LOSSD_HD void Walk(int64_t row, int first, const Pack& shares, uint64_t& position) const {
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const uint32_t chance = ChanceOf(shares[i]);
      const auto slot = static_cast<int64_t>(position >> kChanceBits);
      if (Reaches(position, chance) && slot < slots) {
        picks[row * slots + slot] = {first + i, shares[i]};
      }
      position += chance;
    }
  }

  LOSSD_HD void Finish(int64_t row, uint64_t end) const {
    tallies[row] = {static_cast<int32_t>(end >> kChanceBits),
                    static_cast<int32_t>((end - Offset(row) + kCertain - 1) >> kChanceBits)};
  }
};

// Closes the gaps that DrawPicks left between rows. Rows that end beyond `capacity` are left out.
struct PackPicks {
  int64_t rows;
  int32_t slots;
  const Pick* picks;     // [rows, slots]
  const Tally* tallies;  // [rows]
  int64_t capacity;
  Pick* out;

  LOSSD_HD int32_t Count(int64_t row) const {
    return tallies[row].count < slots ? tallies[row].count : slots;
  }
};

}  // namespace lossd
