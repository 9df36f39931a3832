// A step whose heads are sharded by the trainer, over Context::vocab_group.
#pragma once

#include "engine/runner.h"

namespace lossd {

// All ranks call it together, and later the step's Backward. Weights and biases, and their
// gradients, are this rank's rows. Everything else is whole, and the same on all ranks.
EngineResult ForwardOverGroup(StepRunner& runner, const Request& request, const Context& context);

}  // namespace lossd
