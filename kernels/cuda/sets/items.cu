// Runs a SetKernel with one thread for each of its items.

#include "kernels/cuda/sets/launch.h"
#include "kernels/sets/all.h"

namespace lossd::cuda {
namespace {

// Most have a row for an item, and so few items that small blocks spread them best.
constexpr int kThreads = 64;

template <class Kernel>
__global__ void __launch_bounds__(kThreads) RunItems(const __grid_constant__ Kernel kernel) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < kernel.count) kernel(item);
}

template <class Kernel>
void LaunchAny(CudaBackend& backend, const Kernel& kernel) {
  if constexpr (requires { kernel.count; }) {
    if (kernel.count == 0) return;
    RunItems<<<CeilDiv(kernel.count, kThreads), kThreads, 0, backend.stream()>>>(kernel);
    Check(cudaGetLastError(), "launching a kernel over sets of tokens");
  } else {
    Launch(backend, kernel);
  }
}

}  // namespace

void CudaBackend::Dispatch(SetKernel kernel) {
  std::visit([this](const auto* chosen) { LaunchAny(*this, *chosen); }, kernel);
}

}  // namespace lossd::cuda
