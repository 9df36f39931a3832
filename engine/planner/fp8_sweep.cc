// The slices in which the FP8 plan recomputes the columns that it has not kept.

#include "engine/planner/fp8_sizes.h"
#include "engine/planner/planner.h"

namespace lossd {
namespace {

using v1::Execution;

// The memory of a sweep over blocks of so many rows.
class SweepRoom {
 public:
  SweepRoom(const Problem& p, int64_t slots, int64_t rows, int64_t workspace)
      : p_(p),
        rows_(rows),
        held_(rows * HeldPerRow(p, slots)),
        beside_(rows * HeadPerRow(p, slots)),
        // With one block, the tiles are gone before the hidden gradient exists.
        room_(held_ > workspace
                  ? 0
                  : workspace + (rows == p.rows ? p.hidden_gradient_bytes : 0) - held_ - beside_) {}

  int64_t Bytes(const Fp8Slice& slice) const {
    return held_ + beside_ + slice.tile_rows * p_.costs.tile_per_row +
           Fp8Matrix::StrideFor(slice.cols) * PerCol(slice);
  }

  // Each slice rereads the rows' products, and has launches of its own. So tiles are made shorter
  // until it has `wanted` columns, if that can be done.
  Fp8Slice Widest(int64_t wanted, bool in_gradient, const Execution& limits) const {
    const int64_t least = p_.device.ample_rows;
    for (Fp8Slice slice{0, rows_, in_gradient};;) {
      const int64_t room = room_ - slice.tile_rows * p_.costs.tile_per_row;
      slice.cols =
          SliceCols(p_, std::min(room, p_.device.largest_tile_bytes) / PerCol(slice), limits);
      if (slice.tile_rows <= least || Reaches(slice, wanted, limits)) return slice;
      slice.tile_rows = RoundUp(slice.tile_rows / 2, least);
    }
  }

  bool Reaches(const Fp8Slice& slice, int64_t cols, const Execution& limits) const {
    return slice.cols >= Capped(std::min({p_.vocab, rows_, cols}), limits.max_columns());
  }

 private:
  int64_t PerCol(const Fp8Slice& slice) const {
    const int64_t of_tile = slice.tile_rows * (p_.element_bytes + p_.costs.tile_per_entry) +
                            ForHiddenPerCol(p_, slice.tile_rows);
    return (TrainsHead(p_) && !slice.in_gradient ? Fp8Matrix::StrideFor(rows_) : 0) +
           std::max(of_tile, ForWeightPerCol(p_)) + (rows_ == p_.rows ? 0 : ForWeightPerCol(p_));
  }

  const Problem& p_;
  int64_t rows_;
  int64_t held_;
  int64_t beside_;
  int64_t room_;
};

}  // namespace

Fp8Slice Fp8Sweep::SliceFrom(int64_t first_col, int64_t vocab) const {
  const int64_t left = vocab - first_col;
  // One line is kept spare, for alignment.
  const auto* wide = std::ranges::find_if(wide_slices, [&](const Fp8Slice& each) {
    return each.cols > 0 && (std::min(each.cols, left) + 1) * tokens_per_col <= left;
  });
  Fp8Slice chosen = wide != wide_slices.end() ? *wide : slice;
  chosen.cols = std::min(chosen.cols, left);
  return chosen;
}

std::optional<Fp8Sweep> PlanFp8Sweep(const Problem& p, float fraction, int64_t workspace,
                                     const Execution& limits) {
  const int64_t slots = SlotsFor(p.vocab, fraction);
  const int64_t ample = 8 * p.device.accumulate_depth;
  // Entries are counted in 32 bits.
  for (int64_t most = Capped(std::min(p.rows, (1 << 30) / (slots + 1)), limits.max_rows());
       most > 0; most = most == 1 ? 0 : CeilDiv(most, 2)) {
    const int64_t rows = EvenPart(p, p.rows, most);
    const SweepRoom room(p, slots, rows, workspace);
    const Fp8Slice slice = room.Widest(ample, false, limits);
    // A slice that stays this thin is worse than a second sweep.
    if (!room.Reaches(slice, p.device.accumulate_depth, limits)) continue;
    Fp8Sweep sweep{fraction, slots, rows, slice, room.Bytes(slice)};
    if (rows == p.rows && p.weight_gradient && slice.cols < ample) {
      sweep.tokens_per_col = 1.0 * Fp8Matrix::StrideFor(rows) * p.vocab / p.weight_gradient_bytes;
      int64_t cols = std::min(room.Widest(ample, true, limits).cols, ample);
      for (Fp8Slice& wide : sweep.wide_slices) {
        if (cols < slice.cols) break;
        wide = room.Widest(cols, true, limits);
        wide.cols = std::min(wide.cols, cols);
        sweep.working_bytes = std::max(sweep.working_bytes, room.Bytes(wide));
        cols = SliceCols(p, cols / 2, limits);
      }
    }
    sweep.working_bytes = std::min(sweep.working_bytes, workspace);
    return sweep;
  }
  return {};
}

}  // namespace lossd
