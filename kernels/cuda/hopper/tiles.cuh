// Tile sizes, shared memory, and the order in which tiles are visited.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include "kernels/portable.h"

namespace lossd::cuda::hopper {

// A block computes 128 rows by 256 columns of logits, 64 rows in each of two warpgroups.
// Two blocks form a cluster. They take 256 rows, a band, and share each tile of the weight.
inline constexpr int kTileRows = 128;
inline constexpr int kTileCols = 256;
inline constexpr int kTileDepth = 64;  // 128 bytes of bf16: one swizzled line
inline constexpr int kCluster = 2;
inline constexpr int kBandRows = kCluster * kTileRows;
inline constexpr int kStages = 4;

inline constexpr int kWarpgroup = 128;
inline constexpr int kThreads = 3 * kWarpgroup;  // one group loads, two multiply
inline constexpr int kMathWarps = 8;

// Each warp writes its 16 rows through two buffers of 64 columns.
inline constexpr int kStoreRows = 16;
inline constexpr int kStoreCols = 64;

// Operand tiles use the 128-byte swizzle, whose pattern repeats every 1,024 bytes.
struct alignas(1024) Shared {
  uint16_t hidden[kStages][kTileRows * kTileDepth];
  uint16_t weight[kStages][kTileCols * kTileDepth];
  uint16_t staging[kMathWarps][2][kStoreRows * kStoreCols];
  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterBarrier empty[kStages];
};

// One band over a run of consecutive column tiles, whose row sums stay in registers.
struct Work {
  int band;
  int run;
  int first_tile;
  int end_tile;
};

// Clusters take items in turn. Items go through `group` bands for one run before the next run, so
// that those bands' hidden states stay in L2 and each weight tile is fetched once for all of them.
struct Schedule {
  int bands;
  int tiles;
  int run_length;
  int runs;
  int group;
  int depth_steps;
  int hints;
  // If set, only these bands: a count, then that many indices.
  const int32_t* chosen = nullptr;

  template <class Function>
  __device__ __forceinline__ void ForEach(Function function) const {
    const int count = chosen != nullptr ? chosen[0] : bands;
    for (int item = blockIdx.x / kCluster; item < count * runs; item += gridDim.x / kCluster) {
      const int first_band = item / (group * runs) * group;
      const int height = min(group, count - first_band);
      const int within = item - first_band * runs;
      const int slot = first_band + within % height;
      const int run = within / height;
      function(Work{chosen != nullptr ? chosen[1 + slot] : slot, run, run * run_length,
                    min(tiles, (run + 1) * run_length)});
    }
  }
};

struct Maps {
  CUtensorMap hidden;
  CUtensorMap weight;
  CUtensorMap out;
};

}  // namespace lossd::cuda::hopper
