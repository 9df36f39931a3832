// Chooses how to run a step within a workspace. Pure functions of sizes.
#pragma once

#include <algorithm>
#include <array>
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
  int64_t streamed_rows = 0;  // replaces `gemm_rows` if Backward is streamed
  int64_t redo_rows = 0;   // rows of the kept matrix recomputed at a time, where it does not serve
  int64_t held_bytes = 0;  // between Forward and Backward
  int64_t working_bytes = 0;  // at the peak, beyond the room of the gradients
  // The GEMM of a kept row with the weight needs no row gradient. So it is run for the first
  // `early_rows` while the device would otherwise wait for the host, at the risk that their
  // gradients turn out to be zero: up to `early_split` while the host computes the outputs, and for
  // the others while it computes the row gradients.
  int64_t early_rows = 0;
  int64_t early_split = 0;

  // KEEP_PART: the columns of the two parts of the kept matrix. The first borrows the room of the
  // weight gradient, and may be empty.
  int64_t first_cols = 0;
  int64_t second_cols = 0;

  // FROZEN_HEAD: the rows that Forward multiplies by the weight. Their results take more and more
  // of the room, so that only the first `long_rows` go in chunks of `chunk_rows`, and the rest in
  // `short_chunk_rows`.
  int64_t held_rows = 0;
  int64_t long_rows = 0;
  int64_t short_chunk_rows = 0;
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

// Recomputation goes over tiles of logits, one slice of the vocabulary after another. A slice of
// the weight gradient is summed over its tiles, and a row's hidden gradient over all slices, both
// in fp32. Rows whose sums do not fit are recomputed once more, a block at a time, for the hidden
// gradient alone.
struct Sweep {
  int64_t rows;
  int64_t cols;
  int64_t summed_rows;  // whose hidden sums are held through the first sweep
  // Those sums borrow the room of the hidden gradient, so they are rounded, block by block, before
  // that is allocated.
  bool rounds_first;
  int64_t working_bytes;
};

// The FP8 plan's threshold, as a fraction of a row's probability off the target. Each halving takes
// twice the exact entries, for 30% less noise.
inline constexpr float kFp8Fraction = 0x1p-8f;

// Columns that the FP8 plan recomputes at once.
struct Fp8Slice {
  int64_t cols = 0;
  int64_t tile_rows = 0;  // whose logits are formed at a time
  // Their transposed tail lies in the rows of the weight gradient that have yet to be written.
  bool in_gradient = false;
};

// How the FP8 plan recomputes the columns that it has not kept.
struct Fp8Sweep {
  float fraction;
  int64_t slots;  // for one row's picks
  int64_t rows;   // With fewer than all, the hidden gradient takes a sweep of its own.
  Fp8Slice slice;
  int64_t working_bytes;

  // Where `slice` is thin: wider ones in the gradient, each half the one before. One of them serves
  // while `tokens_per_col` rows of the gradient are left for each of its columns.
  std::array<Fp8Slice, 4> wide_slices = {};
  double tokens_per_col = 0;

  Fp8Slice SliceFrom(int64_t first_col, int64_t vocab) const;
};

struct Fp8Tiling {
  Fp8Sweep sweep;            // of all rows at once, if any columns are kept
  int64_t chunk_rows = 0;    // split at a time
  int64_t score_rows = 0;    // of those, scored at a time
  int64_t kept_cols = 0;     // that Forward splits
  int64_t slice_cols = 0;    // of those, multiplied at a time
  int64_t early_cols = 0;    // of those, multiplied while the host computes the outputs
  bool in_gradient = false;  // The first of those are kept in the memory of the weight gradient.
  // Forward multiplies the tail by the weight, and keeps only the products.
  bool multiplies = false;
  // Backward adds the picks to those in fp32, while the host computes the row gradients.
  bool sums_ahead = false;
  int64_t held_bytes = 0;
  int64_t working_bytes = 0;
};

// The lines of a KeptTail that a weight gradient of so many `bytes` has room for.
struct TailLines {
  int64_t count;
  int64_t stride;
};
TailLines LinesInGradient(int64_t rows, int64_t vocab, int64_t bytes);

// Whether Backward is to visit only the rows' supports.
bool PlansSparse(const Problem& problem, const v1::Execution& limits);

// Both throw kResourceExhausted if nothing fits.
Tiling PlanStep(const Problem& problem, int64_t workspace, const v1::Execution& limits);
// `problem.vocab` counts the columns to recompute. With `has_sums`, all rows' hidden sums exist
// already.
Sweep PlanSweep(const Problem& problem, int64_t workspace, const v1::Execution& limits,
                bool has_sums = false);

// Nothing if not even one row fits.
std::optional<SampleTiling> PlanSample(const Problem& problem, double threshold, int64_t workspace,
                                       const v1::Execution& limits);

// Both give nothing if not even one tile fits.
std::optional<Fp8Tiling> PlanFp8(const Problem& problem, int64_t workspace,
                                 const v1::Execution& limits);
std::optional<Fp8Sweep> PlanFp8Sweep(const Problem& problem, float fraction, int64_t workspace,
                                     const v1::Execution& limits);
// Whether it is estimated to be clearly faster than the exact tiling.
bool Fp8Pays(const Problem& problem, const Fp8Tiling& tiling, const Tiling& exact);

}  // namespace lossd
