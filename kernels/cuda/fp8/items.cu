// Runs an Fp8Kernel with one thread for each of its items.

#include "kernels/cuda/backend.h"
#include "kernels/cuda/team.cuh"
#include "kernels/fp8/all.h"

namespace lossd::cuda {
namespace {

constexpr int kThreads = 128;

template <class Kernel>
__global__ void __launch_bounds__(kThreads) RunFp8Items(const __grid_constant__ Kernel kernel) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < kernel.items()) kernel.template Run<Team<false>>(item);
}

template <class Kernel>
void LaunchItems(const Kernel& kernel, cudaStream_t stream) {
  if (kernel.items() == 0) return;
  RunFp8Items<<<CeilDiv(kernel.items(), kThreads), kThreads, 0, stream>>>(kernel);
  Check(cudaGetLastError(), "launching an FP8 kernel");
}

}  // namespace

void CudaBackend::Dispatch(Fp8Kernel kernel) {
  std::visit([this](const auto* chosen) { LaunchItems(*chosen, stream_); }, kernel);
}

}  // namespace lossd::cuda
