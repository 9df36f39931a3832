// Each sequence's sum of all its logits, without forming them.
#pragma once

#include "engine/scorers/bound_model.h"

namespace lossd {

// Each sequence's sum of its hidden states, masked ones included: [B, H] fp32 on the device.
Tensor SequenceSums(Backend& backend, const Task& task, const Matrix& hidden);

// The sum over t and v of x[t] . w[v] + b[v] is (sum x) . (sum w) + T * sum b.
void EnqueueLogitSums(const Task& task, const TensorMap& inputs, const BoundModel& model,
                      Scores& scores, Pending& pending);

}  // namespace lossd
