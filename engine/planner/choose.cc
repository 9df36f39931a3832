#include "engine/planner/choose.h"

#include "base/fail.h"

namespace lossd {

using v1::Execution;

std::unique_ptr<Plan> ChooseForward(ForwardPass& pass) {
  if (pass.sampling.options && !pass.sampling.obstacle && pass.rows() > 0) {
    if (std::unique_ptr<Plan> sampled = MakeSampledPlan(pass)) return sampled;
  }
  const Tiling tiling = Agreed(pass.context.votes, PlanStep(pass.ProblemOf(pass.rows()),
                                                            pass.workspace_bytes, pass.execution));
  // By default each step has a workspace of its own, and only one that may keep something evicts.
  if (pass.workspace.has_limit() || !pass.wanted.empty()) pass.MakeRoom(tiling.working_bytes);
  switch (tiling.plan) {
    case Execution::KEEP:
      return MakeKeepPlan(tiling);
    case Execution::KEEP_PART:
      return MakeKeepPartPlan(tiling);
    case Execution::FROZEN_HEAD:
      return MakeFrozenHeadPlan(tiling);
    case Execution::ROW_CHUNKS:
      return MakeRowChunkPlan(tiling);
    case Execution::SPARSE:
      return MakeSparsePlan(tiling);
    case Execution::DIRECT:  // the Forward of RECOMPUTE, with no Backward to come
    case Execution::RECOMPUTE:
      return MakeRecomputePlan(tiling);
    default:
      Fail(Code::kInternal, "the plan {} has no class", Execution::Plan_Name(tiling.plan));
  }
}

std::unique_ptr<Plan> ChooseBackward(BackwardPass& pass) {
  if (pass.task.sets.any()) {
    const bool sparse = PlansSparse(pass.ProblemOf(pass.rows()), pass.execution);
    return sparse ? MakeSparsePlan({.plan = Execution::SPARSE}) : nullptr;
  }
  return pass.sampling.options && pass.rows() > 0 ? SampleAgain(pass) : nullptr;
}

std::unique_ptr<Plan> LastResort() { return MakeRecomputePlan({.plan = Execution::RECOMPUTE}); }

}  // namespace lossd
