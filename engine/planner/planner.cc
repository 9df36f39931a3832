#include "engine/planner/planner.h"

#include "engine/planner/fit.h"
#include "engine/planner/sizes.h"

namespace lossd {

using v1::Execution;

namespace {

// With a few rows that have none, as a tool's tokens, the bet is that they get no gradient.
bool MostHaveSupports(const Problem& p) { return 4 * p.costs.supported_rows > 3 * p.rows; }

bool IsForced(const Execution& limits) {
  return limits.plan() != Execution::AUTO && limits.plan() != Execution::SAMPLED &&
         limits.plan() != Execution::FP8;
}

}  // namespace

bool PlansSparse(const Problem& p, const Execution& limits) {
  if (limits.plan() == Execution::SPARSE) return p.costs.supported_rows > 0;
  return !IsForced(limits) && MostHaveSupports(p) && p.costs.narrow_sets;
}

Tiling PlanStep(const Problem& p, int64_t workspace, const Execution& limits) {
  if (!p.any_gradient() || p.rows == 0) return FitRecompute(p, workspace, limits);
  const bool forced = IsForced(limits);
  // A kept matrix has nothing of a support. Wide ones are recomputed, which then takes no GEMM for
  // the logits.
  if (const bool sparse = PlansSparse(p, limits); sparse || (!forced && MostHaveSupports(p))) {
    PlanSweep(p, workspace, limits);
    Tiling tiling = FitRecompute(p, workspace, limits);
    if (sparse) tiling.plan = Execution::SPARSE;
    return tiling;
  }
  std::optional<Tiling> best;
  const auto consider = [&](Execution::Plan plan, auto fit) {
    if (!p.costs.can_keep || (forced && limits.plan() != plan)) return;
    const std::optional<Tiling> tiling = fit(p, workspace, forced, limits);
    if (tiling && (!best || Waste(p, *tiling) < Waste(p, *best))) best = tiling;
  };
  consider(Execution::KEEP, FitKeep);
  // Unless its blocks are much thinner than they could be, no other plan can beat it.
  const auto at_best = [&] { return Waste(p, *FitKeep(p, kUnlimited, forced, limits)); };
  if (best && (forced || Waste(p, *best) < at_best() + 0.2)) return *best;
  consider(Execution::FROZEN_HEAD, FitFrozenHead);
  if (p.reduced) consider(Execution::ROW_CHUNKS, FitRowChunks);
  consider(Execution::KEEP_PART, FitKeepPart);
  if (forced && limits.plan() != Execution::RECOMPUTE) {
    if (best) return *best;
    Refuse("execution.plan: got {}, want one that suits this loss and a workspace of {}",
           Execution::Plan_Name(limits.plan()), FormatSize(workspace + p.reserved_bytes));
  }
  // Any Backward may have to recompute, and it is better to refuse now than then.
  PlanSweep(p, workspace, limits);
  const Tiling recompute = FitRecompute(p, workspace, limits);
  return best && Waste(p, *best) < Waste(p, recompute) - 0.02 ? *best : recompute;
}

}  // namespace lossd
