#include "engine/planner/choose.h"

#include "base/fail.h"

namespace lossd {
namespace {

using v1::Execution;

// Ranks may have different GPUs, and an attempt that failed may have left only some with an
// obstacle.
bool MayTryFp8(const Pass& pass) {
  if (!pass.fp8.asked || pass.rows() == 0) return false;
  if (OnAll(pass.context.votes, !pass.fp8.obstacle)) return true;
  pass.fp8.obstacle = pass.fp8.obstacle.value_or(v1::Fp8Report::DEVICE);
  return false;
}

// Null, with an obstacle, if the step is better run as `exact`.
std::unique_ptr<Plan> Fp8InPlaceOf(const Pass& pass, const Problem& problem, const Tiling& exact,
                                   std::optional<Fp8Tiling> tiling) {
  Votes* votes = pass.context.votes;
  tiling = Agreed(votes, tiling);
  const bool forced = pass.execution.plan() == Execution::FP8;
  if (tiling && (forced || Agreed(votes, Fp8Pays(problem, *tiling, exact)))) {
    pass.MakeRoom(tiling->working_bytes);
    return MakeFp8Plan(*tiling);
  }
  pass.fp8.obstacle = tiling ? v1::Fp8Report::SLOWER : v1::Fp8Report::WORKSPACE;
  return nullptr;
}

}  // namespace

std::unique_ptr<Plan> ChooseForward(ForwardPass& pass) {
  if (pass.sampling.options && !pass.sampling.obstacle && pass.rows() > 0) {
    if (std::unique_ptr<Plan> sampled = MakeSampledPlan(pass)) return sampled;
  }
  const Problem problem = pass.ProblemOf(pass.rows());
  const Tiling tiling =
      Agreed(pass.context.votes, PlanStep(problem, pass.workspace_bytes, pass.execution));
  if (MayTryFp8(pass)) {
    if (auto fp8 = Fp8InPlaceOf(pass, problem, tiling,
                                PlanFp8(problem, pass.workspace_bytes, pass.execution))) {
      return fp8;
    }
  }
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

std::unique_ptr<Plan> LastResort(BackwardPass& pass) {
  const Tiling exact{.plan = Execution::RECOMPUTE, .score_rows = pass.rows()};
  if (MayTryFp8(pass)) {
    const Problem problem = pass.ProblemOf(pass.rows());
    const std::optional<Fp8Sweep> sweep =
        PlanFp8Sweep(problem, kFp8Fraction, pass.workspace_bytes, pass.execution);
    const auto tiling =
        sweep ? std::optional(Fp8Tiling{*sweep, pass.rows(), pass.rows()}) : std::nullopt;
    if (auto fp8 = Fp8InPlaceOf(pass, problem, exact, tiling)) return fp8;
  }
  return MakeRecomputePlan(exact);
}

}  // namespace lossd
