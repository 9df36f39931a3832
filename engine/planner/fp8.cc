// The sizes of the FP8 plan.

#include "engine/entries.h"
#include "engine/planner/fit.h"
#include "engine/planner/sizes.h"
#include "kernels/fp8/tail.h"

namespace lossd {
namespace {

using v1::Execution;

constexpr int64_t kLine = Fp8Matrix::StrideFor(1);

// A row of a real model has a tenth of the picks that it could have. Room is set aside for an
// eighth.
int64_t UsualEntries(int64_t slots) { return slots / 8 + 1; }

int64_t PicksPerRow(int64_t slots) {
  return slots * sizeof(Pick) + sizeof(int32_t) + sizeof(RowTally);
}

// What a row holds from its first tile until its hidden gradient has been written: its picks, those
// as entries, and its fp16 product.
int64_t HeldPerRow(const Problem& p, int64_t slots) {
  return PicksPerRow(slots) + UsualEntries(slots) * kEntryBytes +
         (p.hidden_gradient ? PaddedStride(p.width) * 2 : 0);
}

bool TrainsHead(const Problem& p) { return p.weight_gradient || p.small_gradients; }

// The head's gradients also need the row's hidden state in 8 bits, and room to sort its entries.
int64_t HeadPerRow(const Problem& p, int64_t slots) {
  constexpr int64_t kSortingBytes = 20;
  return TrainsHead(p) ? RoundUp(p.width, kFp8Alignment) + UsualEntries(slots) * kSortingBytes : 0;
}

// The two GEMMs' memory for a column of the tail. The hidden gradient's has the tail of so many
// rows and the weight in 8 bits. The weight gradient's follows it, and has an fp32 product.
int64_t ForHiddenPerCol(const Problem& p, int64_t rows) {
  return p.hidden_gradient ? rows + RoundUp(p.width, kFp8Alignment) : 0;
}
int64_t ForWeightPerCol(const Problem& p) { return p.weight_gradient ? SumsPerRow(p) : 0; }

// The widest aligned slice within `most` columns, of which padding may take some. If it can, its
// weight gradient is whole waves.
int64_t SliceCols(const Problem& p, int64_t most, const Execution& limits) {
  const int64_t unit = most >= WaveRows(p) ? WaveRows(p) : kLine;
  const int64_t fit = most >= Fp8Matrix::StrideFor(p.vocab)
                          ? RoundUp(p.vocab, kFp8Alignment)
                          : std::max<int64_t>(most, 0) / unit * unit;
  return Capped(fit, RoundUp(limits.max_columns(), kFp8Alignment));
}

// As ScoreRows, for rows that each take `per_row` of `room` beside their scoring.
int64_t ChunkRows(const Problem& p, int64_t room, int64_t per_row, const Execution& limits) {
  const int64_t most =
      std::clamp<int64_t>(room, 0, p.device.largest_tile_bytes) / (per_row + p.costs.score_per_row);
  return ScoreRows(p, p.rows, most * p.costs.score_per_row, limits);
}

// Rows become columns of the transposed tail, where each chunk must start on an aligned one.
int64_t Aligned(int64_t rows, int64_t total) {
  return std::min(rows < total ? std::max<int64_t>(rows / kFp8Alignment, 1) * kFp8Alignment : rows,
                  total);
}

std::optional<Fp8Tiling> FitFrozen(const Problem& p, Fp8Tiling tiling, int64_t workspace,
                                   bool forced, const Execution& limits) {
  tiling.held_bytes = p.rows * HeldPerRow(p, tiling.sweep.slots);
  if (tiling.held_bytes > workspace) return {};
  // A chunk is gone before the hidden gradient exists, so it may use its room.
  const int64_t room = workspace + p.gradient_bytes - tiling.held_bytes;
  const int64_t per_row = KeptPerRow(p) + Fp8Matrix::StrideFor(p.vocab);
  const int64_t per_col = RoundUp(p.width, kFp8Alignment);
  // Fewer rows than this are not worth a pass over the weight.
  const int64_t least = Capped(std::min(p.rows, 2 * p.device.tile), limits.max_rows());
  const int64_t beside = room - least * (per_row + p.costs.score_per_row);
  const bool whole = Fp8Matrix::StrideFor(p.vocab) * per_col <= beside;
  tiling.slice_cols = SliceCols(p, (whole ? beside : room / 4) / per_col, limits);
  const int64_t slice = Fp8Matrix::StrideFor(tiling.slice_cols) * per_col;
  tiling.chunk_rows = ChunkRows(p, room - slice, per_row, limits);
  if (tiling.slice_cols == 0 || tiling.chunk_rows < (forced ? 1 : least)) return {};
  if (tiling.chunk_rows < p.rows && tiling.chunk_rows > WaveRows(p)) {
    tiling.chunk_rows -= tiling.chunk_rows % WaveRows(p);
  }
  tiling.score_rows = tiling.chunk_rows;
  tiling.sweep.rows = p.rows;
  tiling.kept_cols = p.vocab;
  tiling.multiplies = true;
  tiling.working_bytes = std::min(
      workspace, tiling.held_bytes + slice + tiling.chunk_rows * (per_row + p.costs.score_per_row));
  return tiling;
}

// Keeps as many columns as leave Forward room for chunks of `least` rows. The tail is gone before
// the hidden gradient exists, so it may use its room.
std::optional<Fp8Tiling> FitKept(const Problem& p, Fp8Tiling tiling, int64_t workspace,
                                 int64_t least, const Execution& limits) {
  const int64_t slots = tiling.sweep.slots;
  const int64_t stride = Fp8Matrix::StrideFor(p.rows);
  const int64_t lent = tiling.in_gradient ? p.weight_gradient_bytes : 0;
  const int64_t first = LinesInGradient(p.rows, p.vocab, lent).count;
  const int64_t held = p.rows * HeldPerRow(p, slots);
  const int64_t forward = workspace + p.gradient_bytes - lent;
  // For the other lines and a slice.
  const int64_t room =
      std::min(forward, workspace + p.hidden_gradient_bytes - p.rows * HeadPerRow(p, slots)) - held;
  const int64_t per_col = std::max({ForHiddenPerCol(p, p.rows), ForWeightPerCol(p), int64_t{1}});
  // The slice gets a quarter of it, or all that the whole tail leaves. It gets more if it would
  // otherwise be so thin that rereading the rows' products takes longer than its GEMM.
  const int64_t spare = std::max({room / 4, room - (p.vocab - first) * stride,
                                  std::min(room / 4 * 3, 2 * p.device.accumulate_depth * per_col)});
  tiling.slice_cols =
      SliceCols(p, std::max(std::min(spare, p.device.largest_tile_bytes) / per_col, kLine), limits);
  const int64_t slice = Fp8Matrix::StrideFor(tiling.slice_cols) * per_col;
  const int64_t for_lines =
      limits.borrow() ? room - slice : std::min(room - slice, workspace - held);
  const int64_t for_chunks = forward - p.rows * PicksPerRow(slots);
  const int64_t for_cols =
      for_chunks - least * (p.costs.score_per_row + PaddedStride(1) * p.element_bytes);
  if (for_lines < 0 || for_cols < 0) return {};

  const int64_t chunk_col = least * p.element_bytes;
  const int64_t most = std::min({first + for_lines / stride, for_cols / chunk_col,
                                 (for_cols + first * stride) / (stride + chunk_col)});
  tiling.kept_cols = most >= p.vocab ? p.vocab : most / kLine * kLine;
  if (tiling.kept_cols == 0) return {};
  const int64_t lines = std::max<int64_t>(tiling.kept_cols - first, 0) * stride;
  const int64_t per_row = PaddedStride(tiling.kept_cols) * p.element_bytes;
  const int64_t chunk = ChunkRows(p, for_chunks - lines, per_row, limits);
  if (chunk == 0) return {};
  tiling.chunk_rows = Aligned(chunk, p.rows);
  tiling.score_rows = std::min(chunk, tiling.chunk_rows);
  // The GEMM that takes as long as a formula. A CPU never waits for one, but its tests cover this.
  const double early = p.device.fp8_speed * p.device.formula_depth * WaveRows(p) / p.rows;
  tiling.early_cols = std::min(RoundUp(static_cast<int64_t>(early) + 1, kLine),
                               tiling.kept_cols / 2 / kLine * kLine);
  tiling.held_bytes = held + lent + lines;
  const int64_t peak = std::max(slice + p.rows * HeadPerRow(p, slots),
                                tiling.chunk_rows * (per_row + p.costs.score_per_row));
  tiling.working_bytes = std::min(
      workspace,
      std::max(held + lines + peak, tiling.kept_cols < p.vocab ? tiling.sweep.working_bytes : 0));
  return tiling;
}

std::optional<Fp8Tiling> FitTrained(const Problem& p, Fp8Tiling tiling, int64_t workspace,
                                    bool forced, const Execution& limits) {
  Execution all_rows = limits;
  all_rows.clear_max_rows();
  const std::optional<Fp8Sweep> sweep = PlanFp8Sweep(p, kFp8Fraction, workspace, all_rows);
  if (!sweep || sweep->rows < p.rows) return {};
  tiling.sweep = *sweep;
  const auto cap = [&](Fp8Slice& slice) {
    slice.tile_rows = Aligned(Capped(slice.tile_rows, limits.max_rows()), p.rows);
  };
  cap(tiling.sweep.slice);
  std::ranges::for_each(tiling.sweep.wide_slices, cap);

  // Forward's chunks and the kept lines vie for the same room.
  std::optional<Fp8Tiling> best;
  for (const bool in_gradient : {true, false}) {
    tiling.in_gradient = in_gradient;
    if (in_gradient && !(p.weight_gradient && limits.borrow())) continue;
    for (int64_t least = p.device.ample_rows; least >= (forced ? kFp8Alignment : 2 * p.device.tile);
         least /= 2) {
      const std::optional<Fp8Tiling> next =
          FitKept(p, tiling, workspace, Aligned(Capped(least, limits.max_rows()), p.rows), limits);
      if (next && (!best || Waste(p, *next) < Waste(p, *best))) best = next;
    }
  }
  return best;
}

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

TailLines LinesInGradient(int64_t rows, int64_t vocab, int64_t bytes) {
  const int64_t stride = Fp8Matrix::StrideFor(std::max(rows, bytes / vocab));
  return {bytes / stride == vocab ? vocab : bytes / stride / kLine * kLine, stride};
}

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

std::optional<Fp8Tiling> PlanFp8(const Problem& p, int64_t workspace, const Execution& limits) {
  const std::optional<Fp8Sweep> sweep = PlanFp8Sweep(p, kFp8Fraction, workspace, limits);
  if (!sweep) return {};
  const Tiling scoring = FitRecompute(p, workspace, limits);
  const Fp8Tiling bare{.sweep = *sweep,
                       .chunk_rows = scoring.score_rows,
                       .score_rows = scoring.score_rows,
                       .working_bytes = scoring.working_bytes};
  const bool forced = limits.plan() == Execution::FP8;
  const auto fit = TrainsHead(p) ? FitTrained : FitFrozen;
  const std::optional<Fp8Tiling> keeping = fit(p, bare, workspace, forced, limits);
  return keeping && (forced || Waste(p, *keeping) < Waste(p, bare)) ? keeping : bare;
}

bool Fp8Pays(const Problem& p, const Fp8Tiling& tiling, const Tiling& exact) {
  return Waste(p, tiling) < Waste(p, exact) - 0.1;
}

}  // namespace lossd
