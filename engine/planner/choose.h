// From a pass to the Plan that runs it.
#pragma once

#include "engine/plans/plan.h"

namespace lossd {

// All ranks come to the same plan, with the same sizes.
std::unique_ptr<Plan> ChooseForward(ForwardPass& pass);

// For a Backward whose Forward's plan is gone, because it was evicted or used by an earlier
// Backward. If the result cannot serve either, the step falls back to LastResort.
std::unique_ptr<Plan> ChooseBackward(BackwardPass& pass);

// Recomputes. In FP8 that may decline, having set the obstacle, and the next one serves any
// Backward.
std::unique_ptr<Plan> LastResort(BackwardPass& pass);

// Each of these is defined by its plan's file in engine/plans.
std::unique_ptr<Plan> MakeKeepPlan(const Tiling& tiling);
std::unique_ptr<Plan> MakeKeepPartPlan(const Tiling& tiling);
std::unique_ptr<Plan> MakeFrozenHeadPlan(const Tiling& tiling);
std::unique_ptr<Plan> MakeRowChunkPlan(const Tiling& tiling);
std::unique_ptr<Plan> MakeRecomputePlan(const Tiling& tiling);
std::unique_ptr<Plan> MakeSparsePlan(const Tiling& tiling);
std::unique_ptr<Plan> MakeFp8Plan(const Fp8Tiling& tiling);
// These two score some rows first. They are null, and leave the reason in `pass.sampling`, if the
// step is better run exact.
std::unique_ptr<Plan> MakeSampledPlan(ForwardPass& pass);
std::unique_ptr<Plan> SampleAgain(BackwardPass& pass);

}  // namespace lossd
