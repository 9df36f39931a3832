// The GPU's side of each SparseKernel.
#pragma once

#include "kernels/cuda/backend.h"
#include "kernels/sparse/kernels.h"

namespace lossd::cuda {

void Launch(CudaBackend& backend, const DrawPicks& draw);
void Launch(CudaBackend& backend, const PackPicks& pack);
void Launch(CudaBackend& backend, const WeighPicks& weigh);
void Launch(CudaBackend& backend, const SortByColumn& sort);
void Launch(CudaBackend& backend, const SparseProduct& product);
void Launch(CudaBackend& backend, const ProductWithTail& product);
void Launch(CudaBackend& backend, const AddSquare& add);

}  // namespace lossd::cuda
