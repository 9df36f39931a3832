// Backward's way to gradients for which nothing was kept: it forms the logits again, tile by tile.
#pragma once

#include "engine/plans/plan.h"

namespace lossd {

// What a plan has done before it sweeps.
struct SweepStart {
  // The head's gradients are final up to this column.
  int64_t first_col = 0;
  // Absent, or the selection's hidden gradient from those columns, in fp32. It is added to.
  Scratch hidden = {};
  // Other rows of the hidden gradient have been written, and those without one cleared.
  bool other_rows_written = false;
};

// Writes the rest of `pass.gradients`, which it asks for no sooner than it must. The selection must
// not be empty.
Work SweepLogits(BackwardPass& pass, const Selection& selection, SweepStart start = {});

}  // namespace lossd
