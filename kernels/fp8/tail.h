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

// Sums over a row's tail, before it is rounded, and so times kTailScale or its square.
struct TailSums {
  float shares = 0;
  float squares = 0;
  float noise = 0;  // the squares, each times its token's OperandNoise

  LOSSD_HD void Merge(const TailSums& other) {
    shares += other.shares;
    squares += other.squares;
    noise += other.noise;
  }
};

// Over the columns that have been split so far.
struct RowTally {
  TailSums tail;
  uint32_t pick_squares;  // Whole numbers add up alike in any order.
};

// cpu/fp8.cc and cuda/fp8/split.cu walk the tile.
struct SplitTail {
  // [rows, cols], with 0 at the targets. Either a kept matrix, which `stats` describes, or else a
  // gradient that is scaled so that the sizes of a whole row add up to at most kHeadroom. Like
  // `noise`, it lies in a Scratch, from an aligned column on.
  Matrix tile;
  const RowStats* stats;
  float fraction;
  int32_t first_col;    // of the tile, in this rank's slice
  int32_t first_token;  // of that slice
  int64_t first_row;    // of the tile, in the step
  Matrix noise;         // [1, cols] bf16: the weight's OperandNoise
  // The tail, for either GEMM. One may be absent.
  Fp8Matrix tail;        // [rows, cols], out
  Fp8Matrix transposed;  // [cols, rows], out
  int32_t slots;
  Pick* picks;        // [rows, slots], appended to in any order
  int32_t* counts;    // [rows] of picks, added to. Any beyond the slots are left out.
  RowTally* tallies;  // [rows], added to

  // Turns the row's entries into shares, times kTailScale.
  LOSSD_HD float ScaleOf(int64_t row) const {
    if (stats == nullptr) return kTailScale / (kHeadroom * fraction);
    return stats[row].top_prob * stats[row].kept_scale / TailThreshold(stats[row], fraction) *
           kTailScale;
  }

  // Splits the pack of a row that begins at column `first`, and returns its tail.
  LOSSD_HD uint64_t Split(int64_t row, int first, float scale, Pack scaled, const Pack& noises,
                          TailSums& sums) const {
    LOSSD_UNROLL
    for (float& value : scaled.values) value *= scale;
    TailSums own = SumsOf(scaled, noises);
    if (!(own.squares < kTailScale * kTailScale)) {
      TakePicks(row, first, scaled);
      own = SumsOf(scaled, noises);
    }
    sums.Merge(own);
    const uint64_t dither = DitherAt(0, first_row + row, first_token + first_col + first);
    return E5M2::Encode(scaled[0], scaled[1], scaled[2], scaled[3], dither) |
           uint64_t{E5M2::Encode(scaled[4], scaled[5], scaled[6], scaled[7], dither >> 32)} << 32;
  }

  LOSSD_HD static TailSums SumsOf(const Pack& scaled, const Pack& noises) {
    TailSums sums;
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const float square = UnfusedProduct(scaled[i], scaled[i]);
      sums.Merge({scaled[i], square, square * noises[i]});
    }
    return sums;
  }

  // NaN is dropped, as a row without a gradient must not spoil the GEMMs. In a row that has one, it
  // reaches the result through the target's entry.
  LOSSD_HD void TakePicks(int64_t row, int first, Pack& scaled) const {
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (fabsf(scaled[i]) >= kTailScale) {
        const float share = scaled[i] / kTailScale;
        const auto square = static_cast<uint32_t>(fminf(share * share + 0.5f, 0x1p30f));
#ifdef __CUDA_ARCH__
        const int32_t slot = atomicAdd(&counts[row], 1);
        atomicAdd(&tallies[row].pick_squares, square);
#else
        const int32_t slot = counts[row]++;
        tallies[row].pick_squares += square;
#endif
        if (slot < slots) picks[row * slots + slot] = {first_col + first + i, share};
      }
      scaled[i] = fabsf(scaled[i]) < kTailScale ? scaled[i] : 0;
    }
  }
};

// What turns a row's picks into entries, and its target's entry.
struct ListedRow {
  int32_t source;  // its row of the hidden states
  int32_t target;  // negative if another rank has it
  float entry;
  float factor;  // turns a share into a gradient
};

// Lists each row's latest picks, and its target if that is among the columns. The picks are put in
// the order of their columns, so that sums over them do not depend on which thread appended first.
struct ListPicks {
  static constexpr int kLanes = 32;  // share a row

  int64_t count;
  const ListedRow* rows;
  const int32_t* starts;  // [count + 1] of the rows' entries, which tell how many picks to take
  int32_t slots;
  const Pick* picks;      // [count, slots]
  const int32_t* counts;  // as in SplitTail
  int32_t first_col;      // is column 0 of `out`
  int32_t end_col;
  Entries out;

  LOSSD_HD int64_t items() const { return count * kLanes; }

  template <class Team>
  LOSSD_HD void Run(int64_t item) const {
    const int64_t i = item / kLanes;
    const int lane = item % kLanes;
    const int32_t entries = starts[i + 1] - starts[i];
    if (entries == 0) return;
    const ListedRow row = rows[i];
    const auto put = [&](int32_t index, int32_t column, float value) {
      out.rows[starts[i] + index] = row.source;
      out.columns[starts[i] + index] = column - first_col;
      out.values[starts[i] + index] = value;
    };
    const bool has_target = row.target >= first_col && row.target < end_col;
    const int32_t taken = entries - (has_target ? 1 : 0);
    if (lane == 0 && has_target) put(taken, row.target, row.entry);
    const Pick* own = picks + i * slots + (counts[i] < slots ? counts[i] : slots) - taken;
    for (int32_t slot = lane; slot < taken; slot += kLanes) {
      int32_t before = 0;
      for (int32_t other = 0; other < taken; ++other) {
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
