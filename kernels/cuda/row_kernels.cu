#include <algorithm>

#include "kernels/cuda/backend.h"
#include "kernels/cuda/team.cuh"
#include "kernels/cuda/tune.h"

namespace lossd::cuda {
namespace {

constexpr int kMaxThreads = 512;

// Distillation holds too much for 64 registers.
template <class Kernel>
constexpr int kBlocksPerSm =
    std::is_same_v<Kernel, DistilRows> || std::is_same_v<Kernel, DistilTile> ? 1 : 2;

template <class Kernel, bool kUsual>
__global__ void __launch_bounds__(kMaxThreads, kUsual ? 2 : kBlocksPerSm<Kernel>)
    RunRows(const __grid_constant__ Kernel kernel, int team_blocks, bool prefetch) {
  Team<kUsual> team(team_blocks, prefetch);
  if constexpr (kUsual) {
    kernel.AsUsual()(team, blockIdx.x / team_blocks);
  } else {
    kernel(team, blockIdx.x / team_blocks);
  }
}

template <class Kernel>
void Launch(const Kernel& kernel, const Gpu& gpu, cudaStream_t stream) {
  if (kernel.rows() == 0) return;
  const int64_t packs = CeilDiv(kernel.width(), kPack);
  const bool wide = packs >= 4096;
  // Spreading a wide row over more threads leaves fewer rows in flight, so they fit in L2.
  const int team_blocks =
      Kernel::kPasses > 1 && wide && gpu.properties.major >= 9 ? Tune("T_BLOCKS", 4) : 1;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(team_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = kernel.rows() * team_blocks;
  config.blockDim =
      std::clamp<int64_t>(RoundUp(packs / 4, kWarp), kWarp, Tune("T_THREADS", kMaxThreads));
  config.stream = stream;
  config.attrs = &cluster;
  config.numAttrs = team_blocks > 1 ? 1 : 0;
  auto* function = RunRows<Kernel, false>;
  if constexpr (requires { kernel.usual(); }) {
    if (kernel.usual()) function = RunRows<Kernel, true>;
  }
  Check(cudaLaunchKernelEx(&config, function, kernel, team_blocks,
                           Kernel::kPasses > 1 && Tune("T_PREFETCH", 1)),
        "launching a row kernel");
}

}  // namespace

void CudaBackend::Run(const RowKernel& kernel) {
  std::visit([this](const auto& chosen) { Launch(chosen, gpu_, stream_); }, kernel);
}

}  // namespace lossd::cuda
