// Each sequence's sum of all its logits, without forming them.
#pragma once

#include "server/engine/bound_model.h"

namespace lossd {

// The sum over t and v of x[t] . w[v] + b[v] is (sum x) . (sum w) + T * sum b.
std::vector<double> LogitSums(const Task& task, const TensorMap& inputs, const BoundModel& model);

}  // namespace lossd
