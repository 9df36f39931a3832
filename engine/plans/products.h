// The two products that turn the gradient of the logits into those of the hidden states and head.
#pragma once

#include "engine/scorers/scorer.h"

namespace lossd {

// Where gradients go. Any may be absent.
struct Sinks {
  Matrix hidden;  // rows without a gradient get zeros, unless `accumulate`
  const std::vector<int32_t>* hidden_rows{};  // by task row; null: the task row itself
  Matrix weight;
  Matrix bias;              // [1, V] fp32
  bool accumulate = false;  // an earlier chunk has written all three, in fp32
  // Told, in stream order, how many of the first rows of `hidden` are final.
  std::function<void(int64_t)> on_final = nullptr;

  std::vector<int32_t> HiddenRowsOf(const Selection& selection) const;
};

void Clear(Backend& backend, const Sinks& sinks);

// The rows of `range` whose row gradients are not zero, in order. Any ranks must all find the same.
Selection Select(RowRange range, std::span<const RowGrad> grads, Ranks* ranks);

// `kept` has the rows of `range`, as Scorer::Score left them, and is used up. The selection must
// not be empty. `early` is absent, or the fp32 product of the first rows of `kept` with the weight.
void MultiplyKept(Scorer& scorer, Selection selection, RowRange range, const Matrix& kept,
                  int64_t block_rows, const Sinks& sinks, Scratch early = {});

// Recomputes the logits instead. Returns the number of tiles.
int64_t MultiplyTiles(Scorer& scorer, const Selection& selection, const Sweep& sweep,
                      const Sinks& sinks, const Context& context);

}  // namespace lossd
