// The sizes of the FP8 plan.

#include "engine/entries.h"
#include "engine/planner/fit.h"
#include "engine/planner/sizes.h"
#include "kernels/fp8/tail.h"

namespace lossd {
namespace {

using v1::Execution;

int64_t Slots(const Problem& p, float fraction) { return SlotsFor(p.vocab, fraction); }

// A row has about a tenth of the picks that it could have. Room is set aside for a quarter.
int64_t UsualEntries(int64_t slots) { return slots / 4 + 1; }

// What a row holds from its first tile until its hidden gradient has been written.
int64_t HeldPerRow(const Problem& p, int64_t slots) {
  return slots * sizeof(Pick) + sizeof(RowTally) + UsualEntries(slots) * kEntryBytes +
         (p.hidden_gradient ? SumsPerRow(p) : 0);
}

// The head's gradients also need the row's hidden state in 8 bits, and its entries sorted.
int64_t HeadPerRow(const Problem& p, int64_t slots) {
  if (!p.weight_gradient && !p.small_gradients) return 0;
  return RoundUp(p.width, kFp8Alignment) +
         UsualEntries(slots) * (kWorkingBytesPerEntry - kEntryBytes);
}

// One column of a slice: the tail transposed with its fp32 product, or the weight in 8 bits.
int64_t SlicePerCol(const Problem& p, int64_t rows) {
  return Fp8Matrix::StrideFor(rows) +
         (p.weight_gradient ? SumsPerRow(p) : RoundUp(p.width, kFp8Alignment));
}

// The widest aligned slice within `most` columns, of which padding may take some.
int64_t SliceCols(const Problem& p, int64_t most, const Execution& limits) {
  const int64_t line = Fp8Matrix::StrideFor(1);
  const int64_t fit = most >= Fp8Matrix::StrideFor(p.vocab)
                          ? RoundUp(p.vocab, kFp8Alignment)
                          : std::max<int64_t>(most, 0) / line * line;
  const int64_t even = RoundUp(EvenPart(p, p.vocab, fit), kFp8Alignment);
  return Capped(std::min(fit, even), RoundUp(limits.max_columns(), kFp8Alignment));
}

// Fewer rows than this are not worth a pass over the weight.
int64_t LeastChunk(const Problem& p, bool forced, const Execution& limits) {
  return forced ? 1 : Capped(std::min(p.rows, 4 * p.device.tile), limits.max_rows());
}

// Sets the rows of a chunk, each of which takes `per_row` of `room` beside its scoring.
void FitChunk(const Problem& p, int64_t room, int64_t per_row, const Execution& limits,
              Fp8Tiling& tiling) {
  const int64_t most = std::max<int64_t>(room, 0) / (per_row + p.costs.score_per_row);
  tiling.chunk_rows = ScoreRows(p, p.rows, most * p.costs.score_per_row, limits);
}

std::optional<Fp8Tiling> FitFrozen(const Problem& p, Fp8Tiling tiling, int64_t workspace,
                                   bool forced, const Execution& limits) {
  tiling.held_bytes = p.rows * HeldPerRow(p, tiling.sweep.slots);
  if (tiling.held_bytes > workspace) return {};
  // A chunk is gone before the hidden gradient exists, so it may use its room.
  const int64_t room = workspace + p.gradient_bytes - tiling.held_bytes;
  const int64_t per_row = KeptPerRow(p) + Fp8Matrix::StrideFor(p.vocab);
  const int64_t per_col = RoundUp(p.width, kFp8Alignment);
  const int64_t beside =
      room - LeastChunk(p, false, limits) / 2 * (per_row + p.costs.score_per_row);
  const bool whole = Fp8Matrix::StrideFor(p.vocab) * per_col <= beside;
  tiling.slice_cols = SliceCols(p, (whole ? beside : room / 4) / per_col, limits);
  const int64_t slice = Fp8Matrix::StrideFor(tiling.slice_cols) * per_col;
  FitChunk(p, room - slice, per_row, limits, tiling);
  if (tiling.slice_cols == 0 || 2 * tiling.chunk_rows < LeastChunk(p, forced, limits)) return {};
  tiling.sweep.rows = p.rows;
  tiling.kept_cols = p.vocab;
  tiling.multiplies = true;
  tiling.working_bytes = std::min(
      workspace, tiling.held_bytes + slice + tiling.chunk_rows * (per_row + p.costs.score_per_row));
  return tiling;
}

// The tail is gone before the hidden gradient exists, so it may use its room.
std::optional<Fp8Tiling> FitTrained(const Problem& p, Fp8Tiling tiling, int64_t workspace,
                                    bool forced, const Execution& limits) {
  Execution all_rows = limits;
  all_rows.clear_max_rows();
  const std::optional<Fp8Sweep> sweep = PlanFp8Sweep(p, kFp8Fraction, workspace, all_rows);
  if (!sweep || sweep->rows < p.rows) return {};
  tiling.sweep = *sweep;
  const int64_t held = p.rows * HeldPerRow(p, sweep->slots);
  const int64_t room =
      workspace + p.hidden_gradient_bytes - held - p.rows * HeadPerRow(p, sweep->slots);
  const int64_t per_col = SlicePerCol(p, p.rows);
  const int64_t line = Fp8Matrix::StrideFor(1);
  // An eighth of the room goes to the slice, or all that the whole tail leaves.
  const int64_t spare = std::max(room / 8, room - p.rows * Fp8Matrix::StrideFor(p.vocab));
  tiling.slice_cols =
      SliceCols(p, std::max(std::min(spare, p.device.largest_tile_bytes) / per_col, line), limits);
  const int64_t slice = Fp8Matrix::StrideFor(tiling.slice_cols) * per_col;

  const int64_t forward = workspace + p.gradient_bytes - held;
  const int64_t least = LeastChunk(p, forced, limits);
  const int64_t most =
      std::min({(room - slice) / p.rows, (limits.borrow() ? forward : workspace - held) / p.rows,
                (forward - least * p.costs.score_per_row) / (p.rows + least * p.element_bytes)});
  tiling.kept_cols = std::min(std::max<int64_t>(most, 0) / line * line, p.vocab);
  if (tiling.kept_cols == 0) return {};
  const int64_t tail = p.rows * Fp8Matrix::StrideFor(tiling.kept_cols);
  const int64_t per_row = PaddedStride(tiling.kept_cols) * p.element_bytes;
  FitChunk(p, forward - tail, per_row, limits, tiling);
  tiling.held_bytes = held + tail;
  const int64_t peak = std::max(slice + p.rows * HeadPerRow(p, sweep->slots),
                                tiling.chunk_rows * (per_row + p.costs.score_per_row));
  tiling.working_bytes = std::min(
      workspace,
      std::max(tiling.held_bytes + peak, tiling.kept_cols < p.vocab ? sweep->working_bytes : 0));
  return tiling;
}

}  // namespace

std::optional<Fp8Sweep> PlanFp8Sweep(const Problem& p, float fraction, int64_t workspace,
                                     const Execution& limits) {
  const int64_t slots = Slots(p, fraction);
  // Entries are counted in 32 bits.
  for (int64_t most = Capped(std::min(p.rows, (1 << 30) / (slots + 1)), limits.max_rows());
       most > 0; most = most == 1 ? 0 : CeilDiv(most, 2)) {
    const int64_t rows = EvenPart(p, p.rows, most);
    const bool whole = rows == p.rows;
    const int64_t held = rows * HeldPerRow(p, slots);
    const int64_t beside = rows * (HeadPerRow(p, slots) + p.costs.tile_per_row);
    // With one block, the tiles are gone before the hidden gradient exists.
    const int64_t room = workspace + (whole ? p.hidden_gradient_bytes : 0) - held - beside;
    // The tile of logits is freed before its tail is transposed.
    const int64_t per_col =
        rows + std::max(rows * (p.element_bytes + p.costs.tile_per_entry), SlicePerCol(p, rows)) +
        (p.weight_gradient && !whole ? SumsPerRow(p) : 0);
    const int64_t cols =
        SliceCols(p, std::min(room, p.device.largest_tile_bytes) / per_col, limits);
    // Each slice rereads the rows' fp32 products, so a thin one is worse than a second sweep.
    const int64_t least =
        Capped(std::min({p.vocab, rows, p.device.accumulate_depth}), limits.max_columns());
    if (held > workspace || cols < least) continue;
    return Fp8Sweep{fraction, slots, rows, cols,
                    std::min(workspace, held + beside + Fp8Matrix::StrideFor(cols) * per_col)};
  }
  return {};
}

std::optional<Fp8Tiling> PlanFp8(const Problem& p, int64_t workspace, const Execution& limits) {
  const std::optional<Fp8Sweep> sweep = PlanFp8Sweep(p, kFp8Fraction, workspace, limits);
  if (!sweep) return {};
  const Tiling scoring = FitRecompute(p, workspace, limits);
  const Fp8Tiling bare{
      .sweep = *sweep, .chunk_rows = scoring.score_rows, .working_bytes = scoring.working_bytes};
  const bool forced = limits.plan() == Execution::FP8;
  const auto fit = p.weight_gradient || p.small_gradients ? FitTrained : FitFrozen;
  const std::optional<Fp8Tiling> keeping = fit(p, bare, workspace, forced, limits);
  return keeping && (forced || Waste(p, *keeping) < Waste(p, bare)) ? keeping : bare;
}

bool Fp8Pays(const Problem& p, const Fp8Tiling& tiling, const Tiling& exact) {
  return Waste(p, tiling) < Waste(p, exact) - 0.1;
}

}  // namespace lossd
