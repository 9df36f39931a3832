// The one Fp8Kernel that is not run item by item.
#pragma once

#include "kernels/cuda/backend.h"
#include "kernels/fp8/tail.h"

namespace lossd::cuda {

void Launch(CudaBackend& backend, const SplitTail& split);

}  // namespace lossd::cuda
