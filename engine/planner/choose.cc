#include "engine/planner/choose.h"

namespace lossd {

using v1::Execution;

std::unique_ptr<Plan> ChooseForward(ForwardPass& pass) {
  if (pass.sampling.options && !pass.sampling.obstacle && pass.rows() > 0) {
    if (std::unique_ptr<Plan> sampled = MakeSampledPlan(pass)) return sampled;
  }
  const Tiling tiling = Agreed(pass.context.votes, PlanStep(pass.ProblemOf(pass.rows()),
                                                            pass.workspace_bytes, pass.execution));
  pass.workspace.MakeRoom(tiling.working_bytes);
  switch (tiling.plan) {
    case Execution::KEEP:
      return MakeKeepPlan(tiling);
    case Execution::ROW_CHUNKS:
      return MakeRowChunkPlan(tiling);
    default:  // DIRECT is the Forward of RECOMPUTE, with no Backward to come.
      return MakeRecomputePlan(tiling);
  }
}

std::unique_ptr<Plan> ChooseBackward(BackwardPass& pass) {
  return pass.sampling.options && pass.rows() > 0 ? SampleAgain(pass) : nullptr;
}

std::unique_ptr<Plan> LastResort() { return MakeRecomputePlan({.plan = Execution::RECOMPUTE}); }

}  // namespace lossd
