// Each plan's sizes for a workspace, or nothing if it does not fit or does not suit the step. A
// plan that is `forced` need not be fast to count as fitting.
#pragma once

#include "engine/planner/planner.h"

namespace lossd {

// How many of `rows` to score at a time, with `room` for their scratch memory.
int64_t ScoreRows(const Problem& p, int64_t rows, int64_t room, const v1::Execution& limits);

std::optional<Tiling> FitKeep(const Problem& p, int64_t workspace, bool forced,
                              const v1::Execution& limits);
std::optional<Tiling> FitKeepPart(const Problem& p, int64_t workspace, bool forced,
                                  const v1::Execution& limits);
std::optional<Tiling> FitFrozenHead(const Problem& p, int64_t workspace, bool forced,
                                    const v1::Execution& limits);
std::optional<Tiling> FitRowChunks(const Problem& p, int64_t workspace, bool forced,
                                   const v1::Execution& limits);
// Throws kResourceExhausted if not even one row fits. Without gradients, this is the plan DIRECT.
Tiling FitRecompute(const Problem& p, int64_t workspace, const v1::Execution& limits);

// The time that a tiling is estimated to take beyond the GEMMs that no plan can do without, in
// GEMMs. Infinite for a plan that has no estimate, which is then only used when forced.
double Waste(const Problem& p, const Tiling& tiling);
// Negative where it is faster than those GEMMs.
double Waste(const Problem& p, const Fp8Tiling& tiling);

}  // namespace lossd
