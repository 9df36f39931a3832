// GEMMs whose epilogue reduces or differentiates the logits, so that they never reach memory.
#pragma once

#include "kernels/cast_matrix.h"
#include "kernels/communicator.h"
#include "kernels/sets/top.h"

namespace lossd {

class FusedKernels {
 public:
  virtual ~FusedKernels() = default;

  virtual const char* name() const = 0;
  virtual bool Accepts(const Matrix& hidden, const CastMatrix& weight) const = 0;
  virtual int64_t ScratchPerRow(int64_t vocab) const = 0;
  // Kept::first must end on a multiple of this, if there is a second part.
  virtual int64_t KeptAlignment() const = 0;

  // A GEMM followed by ScoreLogits. The kept matrix has a scale of its own: see kept_scale.
  // With a communicator, `weight` is this rank's slice, and the statistics are the whole rows'.
  // A row's statistics have the same bits whatever the other rows are, and whatever is kept.
  // Candidates are collected only if nothing is kept or excluded.
  virtual void Score(const Matrix& hidden, const CastMatrix& weight, const LogitOptions& options,
                     const int32_t* targets, RowStats* stats, const Kept& kept,
                     Communicator* communicator, const CandidateLists& candidates) = 0;

  // A GEMM followed by DifferentiateLogits. `weight` is the vocabulary from `first_col` on.
  virtual void Differentiate(const Matrix& hidden, const Matrix& weight, int first_col,
                             const LogitOptions& options, const Coefficients* coefficients,
                             const Matrix& out) = 0;
};

}  // namespace lossd
