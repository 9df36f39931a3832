// Tile sizes, shared memory, and the order in which tiles are visited.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "base/portable.h"

namespace lossd::cuda::hopper {

// A block computes 128 rows by 256 columns of logits, 64 rows in each of two warpgroups.
// Two blocks form a cluster. They take 256 rows, a band, and share each tile of the weight.
inline constexpr int kTileRows = 128;
inline constexpr int kTileCols = 256;
inline constexpr int kTileDepth = 64;  // 128 bytes: one swizzled line
inline constexpr int kCluster = 2;
inline constexpr int kBandRows = kCluster * kTileRows;
inline constexpr int kStages = 4;
// The stages keep every warp of a cluster within kStages + 1 items of the one that announces them,
// so a ring this long needs no "slot is free" barrier.
inline constexpr int kItemSlots = 2 * kStages;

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
  cutlass::arch::ClusterTransactionBarrier announced[kItemSlots];
  int32_t items[kItemSlots];
};

// One band over a run of consecutive column tiles, whose row sums stay in registers.
struct Work {
  int band;
  int run;
  int first_tile;
  int end_tile;
};

// Items go through `group` bands for one run before the next run, so that those bands' hidden
// states stay in L2 and each weight tile is fetched once for all of them. Clusters draw items from
// a counter. A fixed share would let them drift apart, as their clocks differ by 2%, and each would
// then fetch the weight for itself. Who computes an item does not change its result.
struct Schedule {
  int bands;
  int tiles;
  int run_length;
  int first_run;  // A launch may cover only some runs. Its weight then starts with this one.
  int runs;
  int group;
  int depth_steps;
  int weight_steps;   // The steps after these multiply by the adapter.
  uint32_t* counter;  // 0 before and after the kernel
  // If set, only these bands: a count, then that many indices.
  const int32_t* chosen = nullptr;

  // One thread of the cluster `draws`. All others that call this follow it.
  template <class Function>
  __device__ __forceinline__ void ForEach(Shared& shared, bool draws, Function function) const {
    const int count = chosen != nullptr ? chosen[0] : bands;
    for (int item = blockIdx.x / kCluster, turn = 0; item < count * runs; ++turn) {
      const int first_band = item / (group * runs) * group;
      const int height = min(group, count - first_band);
      const int within = item - first_band * runs;
      const int index = first_band + within % height;
      const int run = first_run + within / height;
      function(Work{chosen != nullptr ? chosen[1 + index] : index, run, run * run_length,
                    min(tiles, (run + 1) * run_length)});

      const int slot = turn % kItemSlots;
      // There is one draw after each item, so the last one wraps the counter to 0.
      if (draws)
        Announce(shared, slot, gridDim.x / kCluster + atomicInc(counter, count * runs - 1));
      shared.announced[slot].wait(turn / kItemSlots % 2);
      item = *static_cast<volatile int32_t*>(&shared.items[slot]);
    }
  }

  __device__ static void Announce(Shared& shared, int slot, int item) {
    for (int block = 0; block < kCluster; ++block) {
      shared.announced[slot].arrive_and_expect_tx(sizeof item, block);
      cute::store_shared_remote(item, cute::cast_smem_ptr_to_uint(&shared.items[slot]),
                                cute::cast_smem_ptr_to_uint(&shared.announced[slot]), block);
    }
  }
};

struct Maps {
  // The second of each is for an adapter: the hidden states' last columns, and the adapter itself.
  CUtensorMap hidden[2];
  CUtensorMap weight[2];
  CUtensorMap out[2];  // the two parts of a Kept
  int second_col;      // where the second begins
};

}  // namespace lossd::cuda::hopper
