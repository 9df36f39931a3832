// What a request's `execution`, `sampling` and `fp8` options mean for the choice of plan, before
// its sizes are known.
#pragma once

#include "lossd/executor.h"

namespace lossd {

class Backend;
struct Task;

// Refuses options that no input could make right.
void CheckExecution(const Request& request);

// Whether the request fits `workspace_bytes`, and is quick, under any plan that it may be given.
// Its inputs need only their types and shapes.
bool IsSmall(const Request& request, int64_t workspace_bytes);

// The bytes of the outputs that may be far larger than the request's inputs.
int64_t LargeOutputBytes(const Request& request);

// Why a task cannot be sampled, whatever its rows are.
std::optional<v1::SamplingReport::Obstacle> ObstacleTo(const Task& task,
                                                       const v1::Execution& execution);

// Likewise, why it cannot run in FP8 on this device.
std::optional<v1::Fp8Report::Obstacle> Fp8ObstacleTo(const Task& task,
                                                     const v1::Execution& execution,
                                                     const Backend& backend);

// Whether a Forward kept sampled entries, which its Backward may return. See EntryNames.
inline bool KeptEntries(const v1::Report& forward) {
  return forward.plan() == v1::Execution::SAMPLED;
}

}  // namespace lossd
