// The planner's estimates of time. All are in GEMMs.

#include <cmath>

#include "base/portable.h"
#include "engine/planner/fit.h"
#include "engine/planner/fp8_sizes.h"

namespace lossd {
namespace {

using v1::Execution;

// Of a pass over the weight for so few rows, which reads it, and may have to cast it, all the same.
double PassWaste(const Problem& p, int64_t rows) {
  return (p.device.ridge_rows + (p.cast_rows > 0 ? 0.75 * p.device.accumulate_depth : 0)) / rows;
}

// Of forming all logits again. Unless that is fused, they also go to memory and back, in fp32.
double RecomputeWaste(const Problem& p) {
  return p.costs.gemms + 0.1 + 0.25 * p.costs.tile_per_entry * p.device.accumulate_depth / p.width;
}

// Each chunk also rereads the fp32 weight gradient, mostly hidden behind its GEMM, and Backward
// rounds that gradient in a pass of its own.
double ChunkWaste(const Problem& p, const Tiling& tiling) {
  const double depth = p.weight_gradient ? p.device.accumulate_depth : 0;
  const double hidden = tiling.chunk_rows >= 2 * depth ? 0.85 : 0.5;
  return p.costs.gemms * PassWaste(p, tiling.score_rows) + PassWaste(p, tiling.chunk_rows) +
         (1 - hidden) * depth / tiling.chunk_rows + 0.6 * depth / p.rows;
}

}  // namespace

double Waste(const Problem& p, const Tiling& tiling) {
  const double scoring = p.costs.gemms * PassWaste(p, tiling.score_rows);
  switch (tiling.plan) {
    case Execution::KEEP:
      return scoring + PassWaste(p, tiling.gemm_rows);
    case Execution::ROW_CHUNKS:
      return ChunkWaste(p, tiling);
    case Execution::FROZEN_HEAD: {
      const double ahead = 1.0 * tiling.held_rows / p.rows;
      return scoring + ahead * PassWaste(p, tiling.chunk_rows) + (1 - ahead) * RecomputeWaste(p);
    }
    case Execution::KEEP_PART:
    case Execution::RECOMPUTE: {
      const double kept = 1.0 * (tiling.first_cols + tiling.second_cols) / p.vocab;
      return scoring + PassWaste(p, p.rows) + (1 - kept) * RecomputeWaste(p);
    }
    default:
      return INFINITY;
  }
}

double Waste(const Problem& p, const Fp8Tiling& tiling) {
  constexpr double kUsualPicks = 32;
  constexpr double kLaunches = 300;  // or waits for the device that take as long
  const bool for_both = TrainsHead(p) && p.hidden_gradient;
  const double gemms = int{p.hidden_gradient} + int{p.weight_gradient};
  const bool blocks = tiling.sweep.rows < p.rows;
  const double kept = 1.0 * tiling.kept_cols / p.vocab;
  const double recomputed = (1 - kept) * (blocks && for_both ? 2 : 1);
  // Bytes to and from memory. Of an entry of the logits: splitting it, and transposing it if it was
  // kept. Of the weight: measuring, quantising for each block or chunk, and its gradient's product.
  const double of_entry =
      kept * (p.element_bytes + 1 + (for_both ? 2 : 0)) + recomputed * (p.element_bytes + gemms);
  const bool by_chunk = tiling.multiplies && tiling.slice_cols < p.vocab;
  const double passes = CeilDiv(p.rows, by_chunk ? tiling.chunk_rows : tiling.sweep.rows);
  const double of_weight =
      2 * p.element_bytes + passes * (p.element_bytes + 1 + (p.weight_gradient ? 8 : 0));
  const double memory = (of_entry / p.width + of_weight / p.rows) * p.device.accumulate_depth / 8;
  const double gather_cost =
      p.element_bytes == 4 ? p.device.gather_cost_fp32 : p.device.gather_cost_16_bit;
  return p.costs.gemms * PassWaste(p, tiling.chunk_rows) + recomputed * RecomputeWaste(p) + memory +
         gemms * (1 / p.device.fp8_speed - 1 + kUsualPicks * gather_cost / p.vocab) +
         kLaunches * p.device.launch_cost / (1.0 * p.rows * p.vocab * p.width);
}

}  // namespace lossd
