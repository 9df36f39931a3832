// What a plan works with during one attempt at a Forward or a Backward.
#pragma once

#include "engine/loss_step.h"
#include "engine/planner/budget.h"
#include "engine/plans/gradient_buffers.h"
#include "engine/votes.h"

namespace lossd {

// `workspace_bytes` is what is left for the plan once `reserve` has been set aside.
struct Pass : Call {
  const Task& task;
  Scorer& scorer;
  const Formula& formula;
  Workspace& workspace;
  const v1::Execution& execution;
  const TensorMap& wanted;  // the gradients, by input, without memory
  SamplingState& sampling;
  Fp8State& fp8;
  Reserve reserve;

  const BoundModel& model() const { return scorer.model(); }
  int64_t rows() const { return task.rows(); }
  bool Wants(const std::string& input) const { return wanted.contains(input); }
  // Evicts other steps' plans until this one's `bytes` fit.
  void MakeRoom(int64_t bytes) const { workspace.MakeRoom(bytes + reserve.counted); }
  // For the planner, if so many of the rows are to be computed.
  Problem ProblemOf(int64_t rows) const;

  // For Work::flops. Of one GEMM of so many rows with the whole head, and of those that give the
  // hidden and the weight gradient, as far as they are wanted.
  double GemmFlops(int64_t rows) const;
  double GradientFlops(int64_t rows) const;
};

class ForwardPass : public Pass {
 public:
  explicit ForwardPass(const Pass& pass) : Pass(pass) {}

  // Of the logits of all rows, a reference's or teacher's included.
  double ScoringFlops() const;

  // Runs the formula once the scores in `pending` have reached the host, while the device runs
  // `overlap`. With `work_ahead`, the overlap serves only Backward, so a server may reply before it
  // has ended.
  void EnqueueOutputs(Pending pending, const Overlap& overlap = nullptr, bool work_ahead = true);
  EngineResult TakeResult() { return std::move(result_); }

 private:
  EngineResult result_;
};

class BackwardPass : public Pass {
 public:
  BackwardPass(const Pass& pass, const TensorMap& given);

  // The rows whose gradient is not zero. The first call waits for the scores and runs the formula,
  // while the device runs `overlap`.
  const Selection& Selected(const Overlap& overlap = nullptr);

  const TensorMap& upstream;
  GradientBuffers gradients;

 private:
  std::optional<Selection> selection_;
};

// The rows of `range` whose gradients are not zero, in order. Fails unless all ranks find the same.
Selection Select(RowRange range, std::span<const RowGrad> grads, Votes* votes);

}  // namespace lossd
