// The step that a server computes before it serves.
#pragma once

#include "lossd/memory.h"

namespace lossd {

// Runs both passes of a tiny cross-entropy step as a call would, and compares the loss and both
// gradients with plain arithmetic. A GPU loads cuBLAS and the kernels only at their first use, so
// nothing short of a step shows that it can serve. Throws kFailedPrecondition with the cause.
void SelfTest(Device device, Allocator* allocator = nullptr);

}  // namespace lossd
