// Sums over ranks of the gradients to which every slice of the vocabulary adds.
#pragma once

#include "engine/scorers/bound_model.h"

namespace lossd {

// Adds up an fp32 matrix on the first rank, part by part while later rows are being computed. Does
// nothing without ranks, or for an absent matrix.
class RankSum {
 public:
  RankSum(Communicator* ranks, Backend& backend, const Scratch& matrix)
      : ranks_(matrix ? ranks : nullptr), backend_(backend), matrix_(matrix) {}

  explicit operator bool() const { return ranks_ != nullptr; }

  // The first `rows` are final, in stream order.
  void Start(int64_t rows);
  // All are. Later work sees the sum.
  void Finish();

 private:
  Communicator* ranks_;
  Backend& backend_;
  const Scratch& matrix_;
  int64_t started_ = 0;
};

// On the first rank, all ranks' `part` side by side: [1, vocab] fp32.
Scratch WholeRow(const BoundModel& model, const Matrix& part, int64_t vocab);
// Likewise for a part with a row for each of its tokens: [vocab, part.cols] fp32.
Scratch AllTokens(const BoundModel& model, const Matrix& part, int64_t vocab);

}  // namespace lossd
