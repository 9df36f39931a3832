#include <algorithm>

#include "kernels/cuda/backend.h"
#include "kernels/cuda/convert.h"
#include "kernels/cuda/team.cuh"
#include "kernels/rows/all.h"

namespace lossd::cuda {
namespace {

constexpr int kMaxThreads = 512;

// Distillation holds too much for 64 registers.
template <class Kernel>
constexpr int kBlocksPerSm =
    std::is_same_v<Kernel, DistilRows> || std::is_same_v<Kernel, DistilTile> ? 1 : 2;
template <class Kernel>
constexpr int kBlocksPerSm<Staged<Kernel>> = kBlocksPerSm<Kernel>;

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

// Spreading a wide row over more blocks leaves fewer rows in flight, so that later passes find
// theirs in L2. Little more than a third of an H100's L2 is good for that.
int TeamBlocks(int64_t reread_bytes, const Gpu& gpu) {
  if (gpu.properties.major < 9) return 1;
  const int64_t in_flight = 2 * gpu.properties.multiProcessorCount * reread_bytes;
  int blocks = 1;
  while (blocks < kMaxTeamBlocks && in_flight / blocks > gpu.properties.l2CacheSize * 3 / 8)
    blocks *= 2;
  return blocks;
}

template <class Kernel>
void Launch(const Kernel& kernel, const Gpu& gpu, cudaStream_t stream) {
  if (kernel.rows() == 0) return;
  const int64_t packs = CeilDiv(kernel.width(), kPack);
  int64_t reread = 0;
  if constexpr (requires { kernel.reread_bytes(); }) reread = kernel.reread_bytes();
  const int team_blocks = TeamBlocks(reread, gpu);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(team_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = kernel.rows() * team_blocks;
  config.blockDim = std::clamp<int64_t>(RoundUp(packs / 4, kWarp), kWarp, kMaxThreads);
  config.stream = stream;
  config.attrs = &cluster;
  config.numAttrs = team_blocks > 1 ? 1 : 0;
  auto* function = RunRows<Kernel, false>;
  if constexpr (requires { kernel.usual(); }) {
    if (kernel.usual()) function = RunRows<Kernel, true>;
  }
  Check(cudaLaunchKernelEx(&config, function, kernel, team_blocks, reread > 0),
        "launching a row kernel");
}

}  // namespace

void CudaBackend::Dispatch(RowKernel kernel) {
  const auto* combine = std::get_if<const CombineRows*>(&kernel);
  if (combine != nullptr && TryNarrow(**combine, stream_)) return;
  std::visit([this](const auto* chosen) { Launch(*chosen, gpu_, stream_); }, kernel);
}

}  // namespace lossd::cuda
