// The GPU's side of those SetKernels that are more than one thread an item.
#pragma once

#include "kernels/cuda/backend.h"

namespace lossd::cuda {

void Launch(CudaBackend& backend, const SortPairs& sort);
void Launch(CudaBackend& backend, const DotTokens& dots);
void Launch(CudaBackend& backend, const SelectTop& select);

}  // namespace lossd::cuda
