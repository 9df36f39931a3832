#include "engine/planner/planner.h"

#include <algorithm>
#include <optional>

#include "base/fail.h"
#include "base/size.h"
#include "kernels/sparse/draw.h"

namespace lossd {
namespace {

using v1::Execution;

// When sharded, so that the first block need not wait for the broadcast of all rows.
constexpr int64_t kShardedRows = 8192;
// From a server's reply to the trainer's Backward, in the times that a formula takes. Streamed, no
// gradient leaves before the work ahead ends, so more of it would leave the network idle.
constexpr int64_t kFormulasAway = 5;
constexpr int64_t kStreamedFormulasAway = 1;

int64_t Capped(int64_t size, int64_t limit) { return limit > 0 ? std::min(size, limit) : size; }

// The size of the fewest, equal parts of `total` that are at most `most`, in whole tiles if it can.
int64_t EvenPart(const Problem& p, int64_t total, int64_t most) {
  if (most >= total) return total;
  if (most < 2 * p.device.tile) return std::max<int64_t>(most, 0);
  return RoundUp(CeilDiv(total, CeilDiv(total, most / p.device.tile * p.device.tile)),
                 p.device.tile);
}

int64_t KeptPerRow(const Problem& p) { return PaddedStride(p.vocab) * p.element_bytes; }
int64_t SumsPerRow(const Problem& p) { return PaddedStride(p.width) * 4; }
int64_t HiddenPerRow(const Problem& p) { return PaddedStride(p.width) * p.element_bytes; }

// Rows whose hidden gradient fills the device once.
int64_t WaveRows(const Problem& p) {
  return 128 * std::max<int64_t>(p.device.wave_elements / 128 / p.width, 1);
}

// Rows in a block that is streamed. The transfer of the first block and of the last overlaps
// nothing, but each block rereads the weight.
int64_t StreamedRows(const Problem& p) {
  return std::clamp<int64_t>(WaveRows(p) / p.device.tile * p.device.tile, 1024, 2048);
}

// Rows whose hidden gradient takes about as long as the host takes over a formula. A CPU never
// waits for one, and has such rows only in forced chunks, so that its tests cover them.
int64_t FormulaRows(const Problem& p, const Execution& limits) {
  if (p.smooths) return 0;
  if (p.device.formula_depth == 0) return std::min(p.rows, limits.max_rows());
  return Capped(std::max<int64_t>(p.device.formula_depth / p.vocab, 1) * WaveRows(p),
                limits.max_rows());
}

int64_t ScoreRows(const Problem& p, int64_t rows, int64_t room, const Execution& limits) {
  const int64_t fit = room / std::max<int64_t>(p.costs.score_per_row, 1);
  const int64_t even =
      EvenPart(p, rows, Capped(std::min(fit, p.costs.best_rows), limits.max_rows()));
  return Capped(even, p.streamed ? StreamedRows(p) : p.sharded ? kShardedRows : 0);
}

// Scoring and the two gradient GEMMs for a kept matrix of `rows` rows, all within `room`.
// Unless `forced`, blocks too small to run at speed do not count as fitting.
std::optional<Tiling> FitKept(const Problem& p, int64_t rows, int64_t room, bool forced,
                              const Execution& limits) {
  Tiling tiling{.plan = Execution::KEEP, .chunk_rows = rows, .held_bytes = rows * KeptPerRow(p)};
  room -= tiling.held_bytes;
  tiling.score_rows = ScoreRows(p, rows, room, limits);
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

void AddEarlyRows(const Problem& p, int64_t workspace, const Execution& limits, Tiling& tiling) {
  if (!p.hidden_gradient) return;
  const int64_t each = FormulaRows(p, limits);
  const int64_t served = p.streamed ? kStreamedFormulasAway : kFormulasAway;
  for (const int64_t away : {p.served && limits.work_ahead() ? served : 0, int64_t{0}}) {
    const int64_t rows = std::min((2 + away) * each, p.rows);
    if (tiling.working_bytes + rows * SumsPerRow(p) > workspace) continue;
    tiling.early_rows = rows;
    // The second part covers the formula of Backward. If no rows are left for later, it must also
    // cover the host's work on the factors, and is twice as long. A small first part would not be
    // worth reading the weight for.
    const int64_t third = std::min(rows, RoundUp(rows / 3 + 1, p.device.tile));
    tiling.early_split = rows < p.rows ? rows - each : std::max(third, rows - 2 * each);
    tiling.held_bytes += rows * SumsPerRow(p);
    tiling.working_bytes += rows * SumsPerRow(p);
    return;
  }
}

// In GEMMs: each block of logits rereads the weights, and each chunk the fp32 weight gradient.
double ChunkWaste(const Problem& p, const Tiling& tiling) {
  const double rereading =
      p.device.ridge_rows + (p.weight_gradient ? p.device.accumulate_depth / 2.0 : 0);
  return p.costs.gemms * p.device.ridge_rows / tiling.score_rows + rereading / tiling.chunk_rows;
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
  // Short chunks spend more on rereading the fp32 weight gradient than recomputing would cost.
  const auto worthwhile = static_cast<int64_t>(
      (p.weight_gradient ? p.device.accumulate_depth : p.device.tile) / p.costs.gemms);
  const int64_t least = std::max(p.largest_group, forced ? 1 : std::min(p.rows, worthwhile));
  // The longest chunk may leave room for only thin blocks of fp32 logits.
  std::optional<Tiling> tiling;
  for (int64_t most = low; most >= least; most = most * 7 / 8) {
    const int64_t rows = p.largest_group > 1 ? most : EvenPart(p, p.rows, most);
    const std::optional<Tiling> next = FitKept(p, rows, room, true, limits);
    if (!tiling || (next && ChunkWaste(p, *next) < ChunkWaste(p, *tiling))) tiling = next;
  }
  if (!tiling) return {};
  tiling->plan = Execution::ROW_CHUNKS;
  tiling->held_bytes = sums;
  tiling->working_bytes = std::min(workspace, sums + tiling->working_bytes);
  return tiling;
}

int64_t SweepBytes(const Problem& p, int64_t rows, int64_t cols, bool twice) {
  const int64_t hidden_rows = cols < p.vocab && !twice ? p.rows : rows;
  const int64_t hidden = p.hidden_gradient ? hidden_rows * SumsPerRow(p) : 0;
  const int64_t weight = p.weight_gradient && rows < p.rows ? cols * SumsPerRow(p) : 0;
  return rows * (PaddedStride(cols) * (p.element_bytes + p.costs.tile_per_entry) +
                 p.costs.tile_per_row) +
         (twice ? std::max(hidden, weight) : hidden + weight);
}

// In GEMMs.
double SweepTime(const Problem& p, const Sweep& sweep) {
  const double rows = sweep.rows;
  const double cols = sweep.cols;
  const double gemms = p.costs.gemms * (sweep.twice ? 2 : 1) + (p.hidden_gradient ? 1 : 0) +
                       (p.weight_gradient ? 1 : 0);
  // Sums are reread between tiles, about half of it hidden behind the GEMM.
  const double rereading = (p.hidden_gradient && sweep.cols < p.vocab ? 1 / cols : 0) +
                           (p.weight_gradient && sweep.rows < p.rows ? 1 / rows : 0);
  // Thin tiles reread their operands, and each one is a launch.
  const double waste = 64 / rows + 64 / cols + p.device.launch_cost / (rows * cols * p.width);
  return gemms * (1 + waste) + rereading * p.device.accumulate_depth / 2;
}

int64_t WidestSlice(const Problem& p, int64_t rows, bool twice, int64_t workspace,
                    const Execution& limits) {
  const int64_t entry_bytes = p.element_bytes + p.costs.tile_per_entry;
  const int64_t most =
      Capped(std::min(p.vocab,
                      std::max(p.device.tile, p.device.largest_tile_bytes / (rows * entry_bytes))),
             limits.max_columns());
  if (SweepBytes(p, rows, most, twice) <= workspace) return EvenPart(p, p.vocab, most);
  int64_t low = 0;
  int64_t high = most - 1;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (SweepBytes(p, rows, middle, twice) <= workspace) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return EvenPart(p, p.vocab, low > 64 ? low / 64 * 64 : low);
}

[[noreturn]] void TooSmall(int64_t workspace, int64_t least) {
  Fail(Code::kResourceExhausted, "workspace: got {}, want at least {} for this head",
       FormatSize(workspace), FormatSize(least));
}

}  // namespace

Sweep PlanSweep(const Problem& p, int64_t workspace, const Execution& limits) {
  std::optional<Sweep> best;
  for (int64_t most = Capped(p.rows, limits.max_rows()); most > 0;
       most = most == 1 ? 0 : CeilDiv(most, 2)) {
    const int64_t rows = EvenPart(p, p.rows, most);
    for (const bool twice : {false, true}) {
      const int64_t cols = WidestSlice(p, rows, twice, workspace, limits);
      if (cols == 0) continue;
      const Sweep sweep{rows, cols, twice, SweepBytes(p, rows, cols, twice)};
      if (!best || SweepTime(p, sweep) < SweepTime(p, *best)) best = sweep;
    }
  }
  if (!best) TooSmall(workspace, SweepBytes(p, 1, 1, true));
  return *best;
}

std::optional<SampleTiling> PlanSample(const Problem& p, double threshold, int64_t workspace,
                                       const Execution& limits) {
  const int64_t slots = SlotsFor(p.vocab, threshold);
  const int64_t per_row = KeptPerRow(p) + slots * sizeof(Pick) + p.costs.score_per_row;
  // The chunk is gone before the gradients exist, so it may use their room.
  const int64_t room = std::min(workspace / 2, p.device.sampled_bytes) + p.gradient_bytes;
  const int64_t most = Capped(std::min(room / per_row, p.device.sampled_rows), limits.max_rows());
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

Tiling PlanStep(const Problem& p, int64_t workspace, const Execution& limits) {
  const Execution::Plan wanted =
      limits.plan() == Execution::SAMPLED ? Execution::AUTO : limits.plan();
  if (!p.any_gradient() || p.rows == 0 || wanted == Execution::RECOMPUTE) {
    const int64_t rows = ScoreRows(p, p.rows, workspace, limits);
    if (rows == 0 && p.rows > 0) TooSmall(workspace, p.costs.score_per_row);
    Tiling tiling{.plan = p.any_gradient() ? Execution::RECOMPUTE : Execution::DIRECT,
                  .score_rows = rows,
                  .working_bytes = rows * p.costs.score_per_row};
    // Better to refuse now than in Backward.
    if (p.any_gradient() && rows > 0) PlanSweep(p, workspace, limits);
    return tiling;
  }

  const bool forced = wanted != Execution::AUTO;
  std::optional<Tiling> tiling;
  if (p.can_keep && wanted != Execution::ROW_CHUNKS) {
    tiling = FitKept(p, p.rows, workspace, forced, limits);
    if (tiling) AddEarlyRows(p, workspace, limits, *tiling);
  }
  if (!tiling && p.can_keep && p.reduced && wanted != Execution::KEEP) {
    tiling = FitRowChunks(p, workspace, forced, limits);
  }
  if (tiling) return *tiling;
  if (forced) {
    Refuse("execution.plan: got {}, want one that suits this loss and a workspace of {}",
           Execution::Plan_Name(wanted), FormatSize(workspace));
  }
  Execution fallback = limits;
  fallback.set_plan(Execution::RECOMPUTE);
  return PlanStep(p, workspace, fallback);
}

}  // namespace lossd
