// The two GEMMs that turn a kept matrix into the gradients of the hidden states and the head.
#pragma once

#include "engine/plans/sinks.h"

namespace lossd {

// `kept` has the rows of `range`, as Scorer::Score left them, and is used up. The selection must
// not be empty. `early` is absent, or holds the first rows of `kept` times the weight, in fp32.
void MultiplyKept(Scorer& scorer, Selection selection, RowRange range, const Matrix& kept,
                  int64_t block_rows, const Sinks& sinks, Scratch early = {});

}  // namespace lossd
