// The fused kernels for sm_90a: 16-bit GEMMs whose epilogue scores or differentiates the logits.
#pragma once

#include "kernels/cuda/backend.h"
#include "kernels/fused.h"

namespace lossd::cuda::hopper {

std::unique_ptr<FusedKernels> MakeKernels(CudaBackend& backend);

}  // namespace lossd::cuda::hopper
