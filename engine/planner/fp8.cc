// The sizes of the FP8 plan.

#include "engine/entries.h"
#include "engine/planner/fit.h"
#include "engine/planner/sizes.h"
#include "kernels/fp8/tail.h"

namespace lossd {
namespace {

using v1::Execution;

constexpr int64_t kLine = Fp8Matrix::StrideFor(1);

// A row of a real model has a tenth of the picks that it could have. Room is set aside for an eighth.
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

// The two GEMMs' memory for a column of the tail. The hidden gradient's has the tail of so many rows
// and the weight in 8 bits. The weight gradient's follows it, and has an fp32 product.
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
  const int64_t for_lines = limits.borrow() ? room - slice : std::min(room - slice, workspace - held);
  const int64_t for_chunks = forward - p.rows * PicksPerRow(slots);
  const int64_t for_cols = for_chunks - least * (p.costs.score_per_row + PaddedStride(1) * p.element_bytes);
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
  tiling.early_cols =
      std::min(RoundUp(static_cast<int64_t>(early) + 1, kLine), tiling.kept_cols / 2 / kLine * kLine);
  tiling.held_bytes = held + lent + lines;
  const int64_t peak = std::max(slice + p.rows * HeadPerRow(p, slots),
                                tiling.chunk_rows * (per_row + p.costs.score_per_row));
  tiling.working_bytes =
      std::min(workspace, std::max(held + lines + peak,
                                   tiling.kept_cols < p.vocab ? tiling.sweep.working_bytes : 0));
  return tiling;
}

std::optional<Fp8Tiling> FitTrained(const Problem& p, Fp8Tiling tiling, int64_t workspace,
                                    bool forced, const Execution& limits) {
  Execution all_rows = limits;
  all_rows.clear_max_rows();
  const std::optional<Fp8Sweep> sweep = PlanFp8Sweep(p, kFp8Fraction, workspace, all_rows);
  if (!sweep || sweep->rows < p.rows) return {};
  tiling.sweep = *sweep;
  tiling.sweep.tile_rows = Aligned(Capped(sweep->tile_rows, limits.max_rows()), p.rows);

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

// For blocks of `rows`, whose logits are formed `tile_rows` at a time.
std::optional<Fp8Sweep> FitSweep(const Problem& p, float fraction, int64_t rows, int64_t tile_rows,
                                 int64_t workspace, const Execution& limits) {
  const int64_t slots = SlotsFor(p.vocab, fraction);
  const bool whole = rows == p.rows;
  const int64_t held = rows * HeldPerRow(p, slots);
  const int64_t beside = rows * HeadPerRow(p, slots) + tile_rows * p.costs.tile_per_row;
  // With one block, the tiles are gone before the hidden gradient exists.
  const int64_t room = workspace + (whole ? p.hidden_gradient_bytes : 0) - held - beside;
  const int64_t of_tile =
      tile_rows * (p.element_bytes + p.costs.tile_per_entry) + ForHiddenPerCol(p, tile_rows);
  const int64_t per_col = (TrainsHead(p) ? Fp8Matrix::StrideFor(rows) : 0) +
                          std::max(of_tile, ForWeightPerCol(p)) + (whole ? 0 : ForWeightPerCol(p));
  const int64_t cols = SliceCols(p, std::min(room, p.device.largest_tile_bytes) / per_col, limits);
  if (held > workspace || cols == 0) return {};
  return Fp8Sweep{fraction, slots, rows, tile_rows, cols,
                  std::min(workspace, held + beside + Fp8Matrix::StrideFor(cols) * per_col)};
}

}  // namespace

TailLines LinesInGradient(int64_t rows, int64_t vocab, int64_t bytes) {
  const int64_t stride = Fp8Matrix::StrideFor(std::max(rows, bytes / vocab));
  return {bytes / stride == vocab ? vocab : bytes / stride / kLine * kLine, stride};
}

std::optional<Fp8Sweep> PlanFp8Sweep(const Problem& p, float fraction, int64_t workspace,
                                     const Execution& limits) {
  // Entries are counted in 32 bits.
  const int64_t countable = (1 << 30) / (SlotsFor(p.vocab, fraction) + 1);
  for (int64_t most = Capped(std::min(p.rows, countable), limits.max_rows()); most > 0;
       most = most == 1 ? 0 : CeilDiv(most, 2)) {
    const int64_t rows = EvenPart(p, p.rows, most);
    // Each slice rereads the rows' products. So shorter tiles are taken if they make a thin slice
    // wider, and one that stays thin is worse than a second sweep.
    const auto reaches = [&](const std::optional<Fp8Sweep>& sweep, int64_t cols) {
      return sweep && sweep->cols >= Capped(std::min({p.vocab, rows, cols}), limits.max_columns());
    };
    std::optional<Fp8Sweep> sweep = FitSweep(p, fraction, rows, rows, workspace, limits);
    for (int64_t tile = rows;
         tile > p.device.ample_rows && !reaches(sweep, 8 * p.device.accumulate_depth);) {
      tile = std::max(RoundUp(tile / 2, p.device.ample_rows), p.device.ample_rows);
      sweep = FitSweep(p, fraction, rows, tile, workspace, limits);
    }
    if (reaches(sweep, p.device.accumulate_depth)) return sweep;
  }
  return {};
}

std::optional<Fp8Tiling> PlanFp8(const Problem& p, int64_t workspace, const Execution& limits) {
  const std::optional<Fp8Sweep> sweep = PlanFp8Sweep(p, kFp8Fraction, workspace, limits);
  if (!sweep) return {};
  const Tiling scoring = FitRecompute(p, workspace, limits);
  const Fp8Tiling bare{
      .sweep = *sweep, .chunk_rows = scoring.score_rows, .score_rows = scoring.score_rows, .working_bytes = scoring.working_bytes};
  const bool forced = limits.plan() == Execution::FP8;
  const auto fit = TrainsHead(p) ? FitTrained : FitFrozen;
  const std::optional<Fp8Tiling> keeping = fit(p, bare, workspace, forced, limits);
  return keeping && (forced || Waste(p, *keeping) < Waste(p, bare)) ? keeping : bare;
}

bool Fp8Pays(const Problem& p, const Fp8Tiling& tiling, const Tiling& exact) {
  return Waste(p, tiling) < Waste(p, exact) - 0.1;
}

}  // namespace lossd
