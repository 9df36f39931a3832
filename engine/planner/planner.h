// Chooses how to run a step within a workspace. Pure functions of sizes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "engine/planner/problem.h"
#include "lossd/v1/step.pb.h"

namespace lossd {

// A plan with all of its sizes. Nothing changes them afterwards.
struct Tiling {
  v1::Execution::Plan plan;
  int64_t chunk_rows = 0;     // rows of the kept matrix
  int64_t score_rows = 0;     // rows scored at a time
  int64_t gemm_rows = 0;      // rows of the hidden gradient formed at a time
  int64_t streamed_rows = 0;  // in its place, if Backward turns out to be streamed
  int64_t held_bytes = 0;     // between Forward and Backward
  int64_t working_bytes = 0;  // at the peak, `held_bytes` included
  // The GEMM of a kept row with the weight needs no row gradient. So it is run for the first
  // `early_rows` while the device would otherwise wait for the host, at the risk that their
  // gradients turn out to be zero: up to `early_split` while the host computes the outputs, and for
  // the others while it computes the row gradients.
  int64_t early_rows = 0;
  int64_t early_split = 0;
};

struct SampleTiling {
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
Tiling PlanStep(const Problem& problem, int64_t workspace, const v1::Execution& limits);
Sweep PlanSweep(const Problem& problem, int64_t workspace, const v1::Execution& limits);

// Nothing if not even one row fits.
std::optional<SampleTiling> PlanSample(const Problem& problem, double threshold, int64_t workspace,
                                       const v1::Execution& limits);

}  // namespace lossd
