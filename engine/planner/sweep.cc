// Chooses the tiles in which Backward recomputes the logits.

#include "engine/planner/planner.h"
#include "engine/planner/sizes.h"

namespace lossd {
namespace {

// One tile, with the fp32 sums of its slice of the weight gradient.
int64_t TileBytes(const Problem& p, int64_t rows, int64_t cols) {
  const bool sums = p.weight_gradient && p.weight_element_bytes < 4 && rows < p.rows;
  return rows * (PaddedStride(cols) * (p.element_bytes + p.costs.tile_per_entry) +
                 (p.gathers ? p.costs.tile_per_row : 0)) +
         (sums ? cols * SumsPerRow(p) : 0);
}

// The sweep with these tiles that holds the most hidden sums, if any fits.
std::optional<Sweep> Fit(const Problem& p, int64_t rows, int64_t cols, int64_t workspace,
                         bool has_sums) {
  const int64_t tile = TileBytes(p, rows, cols);
  const int64_t block = p.hidden_gradient ? rows * SumsPerRow(p) : 0;
  const bool for_head = p.weight_gradient || p.small_gradients;
  // With one slice, or no head to train, a block of rows is finished before the next begins.
  if (!has_sums && (!p.hidden_gradient || !for_head || cols >= p.vocab)) {
    if (tile + block > workspace) return {};
    return Sweep{rows, cols, for_head ? p.rows : 0, false, tile + block};
  }
  // Rounding first frees room only if the gradient is narrower than its sums.
  const int64_t rounded = p.hidden_element_bytes < 4 && !has_sums ? rows * HiddenPerRow(p) : 0;
  const int64_t beside = workspace + p.hidden_gradient_bytes - std::max(tile, rounded);
  // When the gradient is allocated, the sums still exist, or their rounded copies do.
  const int64_t fit =
      std::min(beside / SumsPerRow(p), workspace / (rounded > 0 ? HiddenPerRow(p) : SumsPerRow(p)));
  const int64_t summed = fit >= p.rows ? p.rows : std::max<int64_t>(fit, 0) / rows * rows;
  if (summed < p.rows && (has_sums || tile + block > workspace)) return {};
  const int64_t sums = summed * SumsPerRow(p);
  return Sweep{rows, cols, summed, sums > workspace,
               std::min(workspace, tile + std::max(sums, block))};
}

// In GEMMs.
double TimeOf(const Problem& p, const Sweep& sweep) {
  const double rows = sweep.rows;
  const double cols = sweep.cols;
  const bool for_head = p.weight_gradient || p.small_gradients;
  // The share of the rows that take a second sweep, and how often the logits are formed in all.
  const double again = p.hidden_gradient ? 1 - 1.0 * sweep.summed_rows / p.rows : 0;
  const double fills = (for_head || sweep.summed_rows > 0 ? 1 : 0) + again;
  const double gemms =
      p.costs.gemms * fills + (p.hidden_gradient ? 1 : 0) + (p.weight_gradient ? 1 : 0);
  // Sums are reread between tiles, about half of it hidden behind the GEMM. Gathering a block's
  // hidden states again for each slice, or casting a slice again for each block, costs about as
  // much.
  const double by_slice = (p.hidden_gradient ? 1 : 0) + (p.gathers && sweep.rows < p.rows ? 1 : 0);
  const double by_block = (p.weight_gradient ? 1 : 0) + (p.cast_rows > 0 ? 1.5 * again : 0);
  const double rereading =
      (sweep.cols < p.vocab ? by_slice / cols : 0) + (sweep.rows < p.rows ? by_block / rows : 0);
  // Thin tiles reread their operands, and each one is a launch.
  const double waste = p.device.ridge_rows / 2 * (1 / rows + 1 / cols) +
                       p.device.launch_cost / (rows * cols * p.width);
  return gemms * (1 + waste) + rereading * p.device.accumulate_depth / 2;
}

}  // namespace

Sweep PlanSweep(const Problem& p, int64_t workspace, const v1::Execution& limits, bool has_sums) {
  std::optional<Sweep> best;
  const int64_t entry_bytes = p.element_bytes + p.costs.tile_per_entry;
  for (int64_t most_rows = Capped(p.rows, limits.max_rows()); most_rows > 0;
       most_rows = most_rows == 1 ? 0 : CeilDiv(most_rows, 2)) {
    const int64_t rows = EvenPart(p, p.rows, most_rows);
    const int64_t widest =
        std::max(p.device.tile, p.device.largest_tile_bytes / (rows * entry_bytes));
    for (int64_t most =
             Capped(Capped(std::min(p.vocab, widest), limits.max_columns()), p.cast_rows);
         most > 0; most = most > 128 ? most * 7 / 8 / 64 * 64 : most / 2) {
      const std::optional<Sweep> sweep =
          Fit(p, rows, EvenPart(p, p.vocab, most), workspace, has_sums);
      if (!sweep) continue;
      if (!best || TimeOf(p, *sweep) < TimeOf(p, *best)) best = sweep;
      if (sweep->summed_rows == p.rows) break;  // Narrower tiles have nothing more to gain.
    }
  }
  if (!best) TooSmall(p, workspace, TileBytes(p, 1, 1) + (p.hidden_gradient ? SumsPerRow(p) : 0));
  return *best;
}

}  // namespace lossd
