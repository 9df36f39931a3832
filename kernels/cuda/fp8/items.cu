// Runs an Fp8Kernel with one thread for each of its items.

#include "kernels/cuda/backend.h"
#include "kernels/cuda/fp8/split.h"
#include "kernels/cuda/team.cuh"
#include "kernels/fp8/all.h"

namespace lossd::cuda {
namespace {

constexpr int kThreads = 128;

template <class Kernel, bool kUsual>
__global__ void __launch_bounds__(kThreads, 4) RunFp8Items(const __grid_constant__ Kernel kernel) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < kernel.items()) kernel.template Run<Team<kUsual>>(item);
}

template <class Kernel>
void Launch(CudaBackend& backend, const Kernel& kernel) {
  if (kernel.items() == 0) return;
  auto* function = RunFp8Items<Kernel, false>;
  if constexpr (requires { kernel.usual(); }) {
    if (kernel.usual()) function = RunFp8Items<Kernel, true>;
  }
  function<<<CeilDiv(kernel.items(), kThreads), kThreads, 0, backend.stream()>>>(kernel);
  Check(cudaGetLastError(), "launching an FP8 kernel");
}

}  // namespace

void CudaBackend::Dispatch(Fp8Kernel kernel) {
  std::visit([this](const auto* chosen) { Launch(*this, *chosen); }, kernel);
}

}  // namespace lossd::cuda
