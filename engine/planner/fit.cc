#include "engine/planner/fit.h"

#include <algorithm>

#include "engine/planner/sizes.h"
#include "kernels/sparse/draw.h"

namespace lossd {
namespace {

using v1::Execution;

// On a sharded server, so that the first block need not wait for the broadcast of all rows.
constexpr int64_t kShardedRows = 8192;
// How long a trainer takes from a server's reply to its Backward, counted in FormulaRows. The
// server fills that time with early rows. A streamed step does fewer, as no gradient can leave
// until they are done, and the network would idle.
constexpr int64_t kFormulasAway = 5;
constexpr int64_t kStreamedFormulasAway = 1;

// Rows in a block that is streamed. The transfer of the first block and of the last overlaps
// nothing, but each block rereads the weight.
int64_t StreamedRows(const Problem& p) {
  return std::clamp<int64_t>(WaveRows(p) / p.device.tile * p.device.tile, 1024, 2048);
}

// Rows whose hidden gradient takes about as long as the host takes over a formula. A CPU never
// waits for one, and has such rows only in forced chunks, so that its tests cover them.
int64_t FormulaRows(const Problem& p, const Execution& limits) {
  if (p.costs.rewrites) return 0;
  if (p.device.formula_depth == 0) return std::min(p.rows, limits.max_rows());
  return Capped(std::max<int64_t>(p.device.formula_depth / p.vocab, 1) * WaveRows(p),
                limits.max_rows());
}

// Scoring and the two gradient GEMMs for a kept matrix of `rows` rows, all within `room`.
// Unless `forced`, blocks too small to run at speed do not count as fitting.
std::optional<Tiling> FitKept(const Problem& p, int64_t rows, int64_t room, bool forced,
                              const Execution& limits) {
  Tiling tiling{.plan = Execution::KEEP, .chunk_rows = rows, .held_bytes = rows * KeptPerRow(p)};
  room -= tiling.held_bytes;
  tiling.score_rows = tiling.redo_rows = ScoreRows(p, rows, room, limits);
  tiling.gemm_rows =
      p.hidden_gradient ? EvenPart(p, rows, Capped(room / SumsPerRow(p), limits.max_rows())) : rows;
  // The weight's GEMM, if there is one, hides the ranks' sum of the hidden gradient.
  if (p.sharded && !p.weight_gradient)
    tiling.gemm_rows = Capped(tiling.gemm_rows, kShardedRows / 2);
  tiling.streamed_rows = Capped(tiling.gemm_rows, StreamedRows(p));
  const int64_t scaled_hidden = p.weight_gradient ? rows * HiddenPerRow(p) : 0;
  const int64_t least = forced ? 1 : Capped(std::min(rows, p.device.tile), limits.max_rows());
  if (std::min(tiling.score_rows, tiling.gemm_rows) < least || scaled_hidden > room) return {};
  tiling.working_bytes =
      tiling.held_bytes + std::max({tiling.score_rows * p.costs.score_per_row, scaled_hidden,
                                    p.hidden_gradient ? tiling.gemm_rows * SumsPerRow(p) : 0});
  return tiling;
}

// Where the usual early rows do not fit beside the blocks of the hidden gradient, fewer still hide
// most of the host's work. They take two thirds of the blocks' room.
void ShrinkBlocksForEarlyRows(const Problem& p, int64_t most, int64_t workspace, Tiling& tiling) {
  const int64_t wave = WaveRows(p);
  const int64_t room = (workspace - tiling.held_bytes) / SumsPerRow(p);
  const int64_t waves = std::min(most, room * 2 / 3) / wave;
  if (waves < 4) return;
  tiling.early_rows = waves * wave;
  tiling.early_split = waves * 3 / 8 * wave;
  tiling.gemm_rows = std::min(tiling.gemm_rows, (room - tiling.early_rows) / wave * wave);
  tiling.streamed_rows = std::min(tiling.streamed_rows, tiling.gemm_rows);
  tiling.held_bytes += tiling.early_rows * SumsPerRow(p);
  tiling.working_bytes =
      std::max(tiling.working_bytes, tiling.held_bytes + tiling.gemm_rows * SumsPerRow(p));
}

// Backward's share is the last `each` rows, which hide its formula. If all rows are early, no later
// GEMM hides the host's work on the factors either, so its share is twice that. Forward keeps at
// least a third, as fewer rows are not worth reading the weight for.
void SetEarlyRows(const Problem& p, int64_t rows, int64_t each, Tiling& tiling) {
  const int64_t third = std::min(rows, RoundUp(rows / 3 + 1, p.device.tile));
  tiling.early_rows = rows;
  tiling.early_split = rows < p.rows ? rows - each : std::max(third, rows - 2 * each);
  tiling.held_bytes += rows * SumsPerRow(p);
}

void AddEarlyRows(const Problem& p, int64_t workspace, const Execution& limits, Tiling& tiling) {
  if (!p.hidden_gradient) return;
  const int64_t each = FormulaRows(p, limits);
  const int64_t served = p.streamed ? kStreamedFormulasAway : kFormulasAway;
  for (const int64_t away : {p.served && limits.work_ahead() ? served : 0, int64_t{0}}) {
    const int64_t rows = std::min((2 + away) * each, p.rows);
    if (tiling.working_bytes + rows * SumsPerRow(p) > workspace) continue;
    SetEarlyRows(p, rows, each, tiling);
    tiling.working_bytes += rows * SumsPerRow(p);
    return;
  }
  // If all rows are early, no block stands beside them, and they are gone before the weight
  // gradient exists.
  const int64_t all = tiling.held_bytes + p.rows * SumsPerRow(p);
  if (2 * each >= p.rows && limits.borrow() &&
      all <= workspace + std::min(p.weight_gradient_bytes, p.gradient_bytes)) {
    SetEarlyRows(p, p.rows, each, tiling);
    tiling.working_bytes = std::max(tiling.working_bytes, std::min(all, workspace));
    return;
  }
  ShrinkBlocksForEarlyRows(p, std::min(2 * each, p.rows), workspace, tiling);
}

}  // namespace

int64_t ScoreRows(const Problem& p, int64_t rows, int64_t room, const Execution& limits) {
  const int64_t fit = room / std::max<int64_t>(p.costs.score_per_row, 1);
  const int64_t even =
      EvenPart(p, rows, Capped(std::min(fit, p.costs.best_rows), limits.max_rows()));
  return Capped(even, p.streamed ? StreamedRows(p) : p.sharded && p.served ? kShardedRows : 0);
}

std::optional<Tiling> FitKeep(const Problem& p, int64_t workspace, bool forced,
                              const Execution& limits) {
  std::optional<Tiling> tiling = FitKept(p, p.rows, workspace, forced, limits);
  if (!tiling) return {};
  // Scoring is over before the gradients exist, so its blocks may use their room.
  tiling->score_rows =
      ScoreRows(p, p.rows, workspace + p.gradient_bytes - tiling->held_bytes, limits);
  AddEarlyRows(p, workspace, limits, *tiling);
  return tiling;
}

std::optional<Tiling> FitRowChunks(const Problem& p, int64_t workspace, bool forced,
                                   const Execution& limits) {
  const int64_t sums = (p.hidden_gradient ? p.rows : 0) * SumsPerRow(p) +
                       (p.weight_gradient ? p.vocab : 0) * SumsPerRow(p);
  if (sums > workspace) return {};
  // The chunk is gone before the gradients exist, so it may use their room.
  const int64_t room = workspace + p.gradient_bytes - sums;
  int64_t low = 0;
  int64_t high =
      Capped(p.rows, limits.max_rows() > 0 ? std::max(limits.max_rows(), p.largest_group) : 0);
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (FitKept(p, middle, room, forced, limits)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const int64_t least = std::max(p.largest_group, forced ? 1 : std::min(p.rows, p.device.tile));
  // The longest chunk may leave room for only thin blocks of fp32 logits.
  std::optional<Tiling> tiling;
  for (int64_t most = low; most >= least; most = most * 7 / 8) {
    int64_t rows = p.largest_group > 1 ? most : EvenPart(p, p.rows, most);
    // If only a bias or an adapter trains, a chunk is short, and a partial wave is much of its
    // time.
    if (p.small_gradients && !p.weight_gradient && p.largest_group == 1 && most < p.rows &&
        most >= WaveRows(p)) {
      rows = most / WaveRows(p) * WaveRows(p);
    }
    std::optional<Tiling> next = FitKept(p, rows, room, true, limits);
    if (next) next->plan = Execution::ROW_CHUNKS;
    if (!tiling || (next && Waste(p, *next) < Waste(p, *tiling))) tiling = next;
  }
  if (!tiling) return {};
  // Beside the formula of each chunk, if there is room.
  const int64_t early =
      p.hidden_gradient ? std::min(FormulaRows(p, limits), tiling->chunk_rows) : 0;
  if (tiling->working_bytes + early * SumsPerRow(p) <= room) tiling->early_rows = early;
  tiling->held_bytes = sums;
  tiling->working_bytes = std::min(workspace, sums + tiling->working_bytes);
  return tiling;
}

// Backward goes through three stages, each of which must fit. At first, both parts of the kept
// matrix stand beside the hidden sums, the scaled hidden states and the first part's slice of the
// weight gradient. Then the first part is freed and the weight gradient is allocated. Last, the
// second part is freed for the tiles that are recomputed. The hidden gradient exists only after
// that.
std::optional<Tiling> FitKeepPart(const Problem& p, int64_t workspace, bool forced,
                                  const Execution& limits) {
  const int64_t sums = p.hidden_gradient ? p.rows * SumsPerRow(p) : 0;
  const int64_t scaled = p.weight_gradient ? p.rows * HiddenPerRow(p) : 0;
  const int64_t room = workspace + p.hidden_gradient_bytes - sums - scaled;
  const int64_t column = p.rows * p.element_bytes;
  const int64_t slice_row = PaddedStride(p.width) * p.weight_element_bytes;
  // Scoring needs the room that the sums take later.
  const int64_t least_rows =
      Capped(std::min({p.rows, p.costs.best_rows / 4, p.device.ample_rows}), limits.max_rows());
  const int64_t forward = workspace + p.gradient_bytes;
  const int64_t most = std::min(forward - least_rows * p.costs.score_per_row,
                                (limits.borrow() ? forward : workspace) - sums) /
                       column;
  if (sums > workspace || room <= 0 || most <= 0) return {};

  // Rows are padded to whole lines.
  const int64_t line = PaddedStride(1);
  const auto whole = [&](int64_t cols, int64_t alignment) {
    if (!forced) alignment = std::max(alignment, p.device.tile);
    return Capped(std::max<int64_t>(cols, 0) / line * line, limits.max_columns()) / alignment *
           alignment;
  };
  Tiling tiling{.plan = Execution::KEEP_PART, .chunk_rows = p.rows};
  // A column of the first part lies in the weight gradient's room, and takes from `room` only its
  // row of that slice. This gains nothing unless the row is smaller than the column.
  if (p.weight_gradient && (forced || slice_row < column)) {
    const int64_t borrowed = forced ? most / 2 : p.weight_gradient_bytes / column;
    tiling.first_cols =
        whole(std::min({borrowed, room / (forced ? 2 * (slice_row + column) : slice_row), most,
                        p.vocab - 1}),
              p.costs.kept_alignment);
  }
  // A forced first part may outgrow the weight gradient's room.
  const int64_t overflow =
      std::max<int64_t>(PaddedStride(tiling.first_cols) * column - p.weight_gradient_bytes, 0);
  const int64_t second = std::min((room - overflow - tiling.first_cols * slice_row) / column,
                                  most - PaddedStride(tiling.first_cols));
  tiling.second_cols = std::min(whole(second, 1), p.vocab - tiling.first_cols);
  if (tiling.first_cols + tiling.second_cols == 0) return {};

  const int64_t kept =
      (PaddedStride(tiling.first_cols) + PaddedStride(tiling.second_cols)) * column;
  tiling.score_rows = tiling.redo_rows = ScoreRows(p, p.rows, forward - kept, limits);
  // The sweep must find room for a tile beside the sums.
  const int64_t least_tile =
      line * (p.element_bytes + p.costs.tile_per_entry) + p.costs.tile_per_row + SumsPerRow(p);
  if (tiling.score_rows == 0 || room + scaled < least_tile) return {};
  if (p.hidden_gradient) {
    const int64_t each =
        FormulaRows(p, limits) * p.vocab / (tiling.first_cols + tiling.second_cols);
    tiling.early_rows = std::min(p.rows, RoundUp(2 * each, forced ? 1 : WaveRows(p)));
    tiling.early_split =
        tiling.early_rows / 2 / (forced ? 1 : p.device.tile) * (forced ? 1 : p.device.tile);
  }
  tiling.held_bytes = kept + sums;
  tiling.working_bytes =
      std::clamp<int64_t>(tiling.held_bytes + scaled + tiling.first_cols * slice_row -
                              p.hidden_gradient_bytes - p.weight_gradient_bytes,
                          sums, workspace);
  return tiling;
}

std::optional<Tiling> FitFrozenHead(const Problem& p, int64_t workspace, bool forced,
                                    const Execution& limits) {
  if (p.weight_gradient || p.small_gradients || p.costs.rewrites) return {};
  // A chunk is gone before the hidden gradient exists, so it may use its room.
  const int64_t room = workspace + p.gradient_bytes;
  const int64_t per_row = KeptPerRow(p) + p.costs.score_per_row;
  const int64_t least = forced ? 1 : Capped(std::min(p.rows, p.device.tile), limits.max_rows());
  // What the held rows must leave for the last chunk.
  const int64_t spare = std::max(least * per_row, std::min(2 * least * per_row, room / 2));
  Tiling tiling{.plan = Execution::FROZEN_HEAD};
  tiling.held_rows = std::min(p.rows, std::min(workspace, room - spare) / SumsPerRow(p));
  if (tiling.held_rows < least) return {};
  tiling.held_bytes = tiling.held_rows * SumsPerRow(p);

  // Whole waves fill the device best. If the last chunks cannot have one, the earlier ones still
  // can.
  const int64_t wave = WaveRows(p);
  const int64_t most = Capped(std::min(tiling.held_rows, std::max(4 * wave, p.device.ample_rows)),
                              limits.max_rows());
  const int64_t fit = std::min((room - tiling.held_bytes) / per_row, most);
  const int64_t unit = fit == most            ? 1
                       : fit >= wave          ? wave
                       : fit >= p.device.tile ? p.device.tile
                                              : 1;
  tiling.short_chunk_rows = fit / unit * unit;
  const int64_t longer = std::min(RoundUp(tiling.short_chunk_rows, wave), most);
  tiling.long_rows =
      std::min(std::max<int64_t>(room - longer * per_row, 0) / SumsPerRow(p), tiling.held_rows) /
      longer * longer;
  tiling.chunk_rows = 2 * tiling.long_rows > tiling.held_rows ? longer : tiling.short_chunk_rows;
  tiling.score_rows = ScoreRows(p, tiling.chunk_rows, room - tiling.held_bytes, limits);
  tiling.working_bytes = std::min(workspace, tiling.held_bytes + tiling.chunk_rows * per_row);
  return tiling;
}

Tiling FitRecompute(const Problem& p, int64_t workspace, const Execution& limits) {
  const int64_t rows = ScoreRows(p, p.rows, workspace + p.gradient_bytes, limits);
  if (rows == 0 && p.rows > 0) TooSmall(p, workspace, p.costs.score_per_row);
  return {.plan = p.any_gradient() ? Execution::RECOMPUTE : Execution::DIRECT,
          .score_rows = rows,
          .working_bytes = std::min(workspace, rows * p.costs.score_per_row)};
}

std::optional<SampleTiling> PlanSample(const Problem& p, double threshold, int64_t workspace,
                                       const Execution& limits) {
  const int64_t slots = SlotsFor(p.vocab, threshold);
  const int64_t per_row = KeptPerRow(p) + slots * sizeof(Pick) + p.costs.score_per_row;
  // The chunk is gone before the gradients exist, so it may use their room.
  const int64_t room = std::min(workspace / 2, p.device.sampled_bytes) + p.gradient_bytes;
  const int64_t most = Capped(std::min(room / per_row, p.device.ample_rows), limits.max_rows());
  if (most == 0) return {};
  const int64_t first = std::min(
      {p.rows, most,
       std::clamp(p.rows / 16 / p.device.tile * p.device.tile, p.device.tile, 4 * p.device.tile)});
  const int64_t chunk = std::max(first, EvenPart(p, p.rows - first, most));
  return SampleTiling{.first_rows = first,
                      .twin_rows = std::min(first, p.device.tile),
                      .chunk_rows = chunk,
                      .score_rows = std::min(chunk, p.costs.best_rows),
                      .slots = slots,
                      .most_entries = std::min<int64_t>(workspace / kWorkingBytesPerEntry, 1 << 30),
                      .working_bytes = std::min(workspace, chunk * per_row),
                      .forced = limits.plan() == Execution::SAMPLED,
                      .defers = FormulaRows(p, limits) > 0};
}

}  // namespace lossd
