// Chooses how to run a step within a workspace. Pure functions of sizes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "lossd/v1/step.pb.h"

namespace lossd {

// What a scorer needs, in bytes unless noted.
struct ScorerCosts {
  int64_t score_per_row = 0;
  int64_t tile_per_row = 0;    // while recomputing, beyond the tile of the gradient
  int64_t tile_per_entry = 0;  // likewise
  int64_t best_rows = 0;       // more rows than this in one block are no faster
  double products = 1;         // the cost of the logits, in products of the model's own size
};

struct Problem {
  int64_t rows;
  int64_t width;
  int64_t vocab;
  int element_bytes;  // of the compute type
  ScorerCosts costs;

  bool hidden_gradient = false;
  bool weight_gradient = false;
  bool bias_gradient = false;
  int64_t gradient_bytes = 0;  // of all that Backward returns

  bool can_keep = true;       // a kept matrix can serve the row gradients that will come
  bool reduced = false;       // the row gradients are known in Forward, up to one factor
  int64_t largest_group = 1;  // the most rows whose row gradients depend on each other

  // Rows whose hidden gradient the device forms while the host works out a formula, and the number
  // of such pauses that a trainer takes between the passes.
  int64_t pause_rows = 0;
  int64_t pauses_away = 0;

  bool any_gradient() const { return hidden_gradient || weight_gradient || bias_gradient; }
};

struct Plan {
  v1::Execution::Plan kind;
  int64_t chunk_rows = 0;     // rows of the kept matrix
  int64_t score_rows = 0;     // rows scored at a time
  int64_t product_rows = 0;   // rows of the hidden gradient formed at a time
  int64_t held_bytes = 0;     // between Forward and Backward
  int64_t working_bytes = 0;  // at the peak, `held_bytes` included
  // The product of a kept row with the weight needs no row gradient. So these first rows' are
  // formed while the device would wait, at the risk that their row gradients turn out to be zero:
  // up to `early_split` beside the outputs, and the others beside the row gradients.
  int64_t early_rows = 0;
  int64_t early_split = 0;
};

struct SamplePlan {
  int64_t first_rows;  // of the first chunk, which is short because it may be for nothing
  int64_t twin_rows;
  int64_t chunk_rows;
  int64_t score_rows;
  int64_t slots;         // for one row's picks
  int64_t most_entries;  // of the step
  int64_t working_bytes;
  bool forced;
  bool defers;  // Forward returns while the device is still at the last chunk

  int64_t drawn_rows() const { return std::max(chunk_rows, first_rows + twin_rows); }
};

// At the peak of a sampled Backward, while they are sorted.
inline constexpr int64_t kWorkingBytesPerEntry = 48;

// Recomputation goes over tiles of logits. A gradient that sums over several tiles is held in fp32
// meanwhile. If that is too large, each gradient gets a sweep of its own, in the order that suits
// it.
struct Sweep {
  int64_t rows;
  int64_t cols;
  bool twice;
  int64_t working_bytes;
};

// Both throw kResourceExhausted if nothing fits.
Plan PlanStep(const Problem& problem, int64_t workspace, const v1::Execution& limits);
Sweep PlanSweep(const Problem& problem, int64_t workspace, const v1::Execution& limits);

// Nothing if not even one row fits.
std::optional<SamplePlan> PlanSample(const Problem& problem, double threshold, int64_t workspace,
                                     const v1::Execution& limits);

}  // namespace lossd
