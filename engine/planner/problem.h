// A step as the planner sees it: sizes, and nothing of its values.
#pragma once

#include <cstdint>

#include "kernels/profile.h"

namespace lossd {

// A workspace that any step fits. No larger one is planned for, so that sums of sizes cannot
// overflow.
inline constexpr int64_t kUnlimited = int64_t{1} << 56;

// What a scorer needs, in bytes unless noted.
struct ScorerCosts {
  int64_t score_per_row = 0;
  int64_t tile_per_row = 0;    // while recomputing, beyond the tile of the gradient
  int64_t tile_per_entry = 0;  // likewise
  int64_t best_rows = 0;       // more rows than this in one block are no faster
  double gemms = 1;            // the cost of the logits, in GEMMs of the model's own size
  int64_t kept_alignment = 8;  // see FusedKernels::KeptAlignment
  bool can_keep = true;        // a kept matrix can serve the row gradients that will come
  bool rewrites = false;       // once Backward has rewritten it

  // With sets of tokens.
  int64_t supported_rows = 0;  // that have a support, outside which their gradient is usually zero
  bool narrow_sets = false;    // gathering their ids' rows is faster than a GEMM
  bool scores_densely = true;  // Forward runs a GEMM even if it keeps nothing
};

struct Problem {
  int64_t rows;
  int64_t width;      // H, and an adapter's columns
  int64_t vocab;      // of this rank's slice
  int element_bytes;  // of the compute type
  ScorerCosts costs;
  DeviceProfile device;

  bool hidden_gradient = false;
  bool weight_gradient = false;
  bool small_gradients = false;  // of the bias or the adapter
  // The gradients' room, which a plan may borrow while they do not exist: all that is free in
  // Forward, and that of the hidden and the weight gradient.
  int64_t gradient_bytes = 0;
  int64_t hidden_gradient_bytes = 0;
  int64_t weight_gradient_bytes = 0;
  // Of an element of those two, if they are wanted.
  int hidden_element_bytes = 4;
  int weight_element_bytes = 4;

  int64_t adapter_cols = 0;    // which have thin GEMMs of their own
  int64_t reserved_bytes = 0;  // of the workspace, before the planner was given the rest
  int64_t cast_rows = 0;       // if the weight is cast in slices, their rows
  bool gathers = true;         // the rows are not consecutive among the hidden states

  bool reduced = false;  // the row gradients are known in Forward, up to one factor, or so we bet
  int64_t largest_group = 1;  // the most rows whose row gradients depend on each other

  // See EngineContext.
  bool served = false;
  bool streamed = false;
  bool sharded = false;

  bool any_gradient() const { return hidden_gradient || weight_gradient || small_gradients; }
};

}  // namespace lossd
