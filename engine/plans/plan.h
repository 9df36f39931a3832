// A plan is one way to run a step: what Forward keeps, and how Backward gets the gradients from it.
#pragma once

#include "engine/planner/planner.h"
#include "engine/plans/pass.h"

namespace lossd {

// What a plan did in one pass. The first six fields go into the pass's Report.
struct Work {
  v1::Execution::Plan plan;
  int64_t rows = 0;
  int64_t chunks = 0;
  int64_t workspace_bytes = 0;
  std::optional<v1::SamplingReport> sampling = std::nullopt;
  std::optional<v1::Fp8Report> fp8 = std::nullopt;
  double flops = 0;
  // From Forward: what the plan now keeps. Without a value, the plan is destroyed at once.
  std::optional<int64_t> held_bytes = std::nullopt;
  int64_t borrowed_bytes = 0;  // of those, from the room of the gradients
};

// Owns what it keeps between the passes, which is only a cache: the workspace may destroy a plan to
// make room for another step's, and a plan serves at most one Backward. It must hold no reference
// to a pass once that has ended. When sharded, every rank runs the same plan and must take the same
// branches.
class Plan {
 public:
  virtual ~Plan() = default;

  // Scores every row, and calls `pass.EnqueueOutputs` once.
  virtual Work Forward(ForwardPass& pass) = 0;

  // Writes all of `pass.gradients`. Or returns nothing, having written nothing that it has not
  // discarded, if what it keeps cannot serve these upstream gradients. The step then recomputes.
  virtual std::optional<Work> Backward(BackwardPass& pass) = 0;
};

}  // namespace lossd
