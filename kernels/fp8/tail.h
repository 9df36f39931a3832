// Splits the gradient of the logits into a few exact entries a row and a dense tail in e5m2.
//
// An entry's share is its size over its row's threshold, which is a fixed fraction of all that the
// row has off the target. Shares of 1 and more are picked, so a row has at most 1 / fraction picks.
// The tail holds the other shares, times kTailScale.
#pragma once

#include "kernels/fp8/format.h"
#include "kernels/rows/team.h"
#include "kernels/sparse/weigh.h"

namespace lossd {

// The largest power of two in e5m2, which leaves 31 binades below it.
inline constexpr float kTailScale = 0x1p15f;

// As a probability. The floor keeps the scale of a row that has nothing off its target finite.
LOSSD_HD float TailThreshold(const RowStats& stats, float fraction) {
  return fmaxf(stats.rest * fraction, 0x1p-60f);
}

// Sums over a row's tail, before it is rounded.
struct TailSums {
  float shares = 0;
  float squares = 0;
  float noise = 0;         // the squares, each times its token's OperandNoise
  float pick_squares = 0;  // of the shares that are not in the tail

  LOSSD_HD void Merge(const TailSums& other) {
    shares += other.shares;
    squares += other.squares;
    noise += other.noise;
    pick_squares += other.pick_squares;
  }
};

// Over the columns that have been split so far.
struct RowTally {
  int32_t picks;  // Any beyond the row's slots were left out.
  TailSums tail;
};

struct SplitTail {
  // [rows, cols], with 0 at the targets. Either a kept matrix, which `stats` describes, or else a
  // gradient that is scaled so that the sizes of a whole row add up to at most kHeadroom.
  Matrix tile;
  const RowStats* stats;
  float fraction;
  int32_t first_col;    // of the tile, in this rank's slice
  int32_t first_token;  // of that slice
  int64_t first_row;    // of the tile, in the step
  Matrix noise;         // [1, cols] bf16: the weight's OperandNoise
  Fp8Matrix tail;       // [rows, cols], out
  int32_t slots;
  Pick* picks;        // [rows, slots], appended to in any order
  RowTally* tallies;  // [rows], added to

  int64_t rows() const { return tile.rows; }
  int64_t width() const { return tail.depth(); }

  bool usual() const { return tile.InWholePacksOf(DType::kBF16); }
  LOSSD_HD SplitTail AsUsual() const {
    SplitTail known = *this;
    known.tile.dtype = known.noise.dtype = DType::kBF16;
    return known;
  }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const float scale = stats != nullptr ? stats[row].top_prob * stats[row].kept_scale /
                                               TailThreshold(stats[row], fraction)
                                         : 1 / (kHeadroom * fraction);
    const auto fold = [&](TailSums& sums, int first, Pack& shares, Pack& noises) {
      bool all_small = true;
      LOSSD_UNROLL
      for (float& share : shares.values) all_small &= fabsf(share *= scale) < 1;
      if (!all_small) TakePicks(row, first, shares, sums);
      const uint64_t dither = DitherAt(0, first_row + row, first_token + first_col + first);
      uint64_t bytes = 0;
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const float square = shares[i] * shares[i];
        sums.shares += shares[i];
        sums.squares += square;
        sums.noise += square * noises[i];
        bytes |= uint64_t{E5M2::Encode(shares[i] * kTailScale, dither >> 8 * i)} << 8 * i;
      }
      tail.At<uint64_t>(row, first) = bytes;
    };
    const auto sums = team.template Reduce<TailSums>(tail.depth(), tile[row], noise[0], fold);
    if (team.leader()) tallies[row].tail.Merge(sums);
  }

  // NaN is dropped, as a row without a gradient must not spoil the GEMMs. In a row that has one, it
  // reaches the result through the target's entry.
  LOSSD_HD void TakePicks(int64_t row, int first, Pack& shares, TailSums& sums) const {
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (fabsf(shares[i]) >= 1) {
#ifdef __CUDA_ARCH__
        const int32_t slot = atomicAdd(&tallies[row].picks, 1);
#else
        const int32_t slot = tallies[row].picks++;
#endif
        sums.pick_squares += shares[i] * shares[i];
        if (slot < slots) picks[row * slots + slot] = {first_col + first + i, shares[i]};
      }
      shares[i] = fabsf(shares[i]) < 1 ? shares[i] : 0;
    }
  }
};

// Some of a row's picks, and its target's entry.
struct ListedRow {
  int32_t source;  // its row of the hidden states
  int32_t first;   // where its entries go
  int32_t begin;   // slots
  int32_t end;
  int32_t target;  // negative if it is not listed
  float entry;
  float factor;  // turns a share into a gradient

  LOSSD_HD int32_t entries() const { return end - begin + (target >= 0 ? 1 : 0); }
};

// Turns picks into entries. A row's are put in the order of their columns, so that sums over them
// do not depend on which thread appended first.
struct ListPicks {
  static constexpr int kLanes = 32;  // share a row

  int64_t count;
  const ListedRow* rows;
  int32_t slots;
  const Pick* picks;  // [count, slots]
  int32_t first_col;  // is column 0 of `out`
  Entries out;

  LOSSD_HD int64_t items() const { return count * kLanes; }

  template <class Team>
  LOSSD_HD void Run(int64_t item) const {
    const ListedRow row = rows[item / kLanes];
    const Pick* own = picks + item / kLanes * slots;
    const int lane = item % kLanes;
    const auto put = [&](int32_t index, int32_t column, float value) {
      out.rows[row.first + index] = row.source;
      out.columns[row.first + index] = column - first_col;
      out.values[row.first + index] = value;
    };
    if (lane == 0 && row.target >= 0) put(row.end - row.begin, row.target, row.entry);
    for (int32_t slot = row.begin + lane; slot < row.end; slot += kLanes) {
      int32_t before = 0;
      for (int32_t other = row.begin; other < row.end; ++other) {
        before += own[other].column < own[slot].column ? 1 : 0;
      }
      put(before, own[slot].column, own[slot].share * row.factor);
    }
  }
};

// The bias's gradient: out = scale * (transposed tail * factors) + exact, plus out itself with
// `accumulate`.
struct SumTail {
  Fp8Matrix transposed;  // [tokens, rows]
  Matrix factors;        // [1, rows]
  float scale;
  const float* exact;  // [tokens]
  float* out;          // [tokens]
  bool accumulate;

  int64_t rows() const { return transposed.rows; }
  int64_t width() const { return transposed.cols; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t token) const {
    const auto fold = [&](TailSums& sums, int first, Pack& weights, Pack& /*unused*/) {
      const uint64_t bytes = transposed.At<uint64_t>(token, first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) sums.shares += weights[i] * E5M2::Decode(bytes >> 8 * i);
    };
    const float sum =
        team.template Reduce<TailSums>(transposed.cols, factors[0], Row{}, fold).shares;
    if (team.leader()) out[token] = scale * sum + exact[token] + (accumulate ? out[token] : 0);
  }
};

}  // namespace lossd
