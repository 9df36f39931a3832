// What the FP8 plan keeps from Forward, and the sizes of its chunks and slices.

#include "engine/planner/fit.h"
#include "engine/planner/fp8_sizes.h"

namespace lossd {
namespace {

using v1::Execution;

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
  const int64_t with_sums = tiling.held_bytes + p.rows * SumsPerRow(p);
  tiling.sums_ahead = with_sums <= workspace;
  const int64_t scoring = slice + tiling.chunk_rows * (per_row + p.costs.score_per_row);
  tiling.working_bytes =
      std::max(std::min(workspace, tiling.held_bytes + scoring), tiling.sums_ahead ? with_sums : 0);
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
  tiling.slice_cols = SliceCols(
      p, std::max(std::min(spare, p.device.largest_tile_bytes) / per_col, kFp8Line), limits);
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
  tiling.kept_cols = most >= p.vocab ? p.vocab : most / kFp8Line * kFp8Line;
  if (tiling.kept_cols == 0) return {};
  const int64_t lines = std::max<int64_t>(tiling.kept_cols - first, 0) * stride;
  const int64_t per_row = PaddedStride(tiling.kept_cols) * p.element_bytes;
  const int64_t chunk = ChunkRows(p, for_chunks - lines, per_row, limits);
  if (chunk == 0) return {};
  tiling.chunk_rows = Aligned(chunk, p.rows);
  tiling.score_rows = std::min(chunk, tiling.chunk_rows);
  // The GEMM that takes as long as a formula. A CPU never waits for one, but its tests cover this.
  const double early = p.device.fp8_speed * p.device.formula_depth * WaveRows(p) / p.rows;
  tiling.early_cols = std::min(RoundUp(static_cast<int64_t>(early) + 1, kFp8Line),
                               tiling.kept_cols / 2 / kFp8Line * kFp8Line);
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

}  // namespace

TailLines LinesInGradient(int64_t rows, int64_t vocab, int64_t bytes) {
  const int64_t stride = Fp8Matrix::StrideFor(std::max(rows, bytes / vocab));
  return {bytes / stride == vocab ? vocab : bytes / stride / kFp8Line * kFp8Line, stride};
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
