// The plain case of CombineRows, at the speed of memory.
#pragma once

#include <cuda_runtime.h>

#include "kernels/rows/combine.h"

namespace lossd::cuda {

// Enqueues the kernel and returns true, if all that it does is scale a large fp32 matrix into a
// 16-bit one. Casting a weight and rounding its gradient are of that kind.
bool TryNarrow(const CombineRows& kernel, cudaStream_t stream);

}  // namespace lossd::cuda
