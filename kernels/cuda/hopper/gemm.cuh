// The persistent, warp-specialised GEMM hidden * weight^T. An epilogue consumes each tile.
//
// One thread feeds a ring of stages with TMA, running ahead across tiles. Two warpgroups multiply
// with wgmma. Rows, columns and depth past the matrices' ends are loaded as zeros.
//
// An epilogue provides
//   kType                            of the operands and of what it stores: bf16 or fp16
//   State Begin(row)                 before a run; the thread holds `row` and `row + 8`
//   Prefetch(State&, first_col)      before a tile's GEMM, to hide its loads
//   Consume(State&, Fragment&, TileWriter&)
//   End(State&, run)
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "kernels/cuda/hopper/fragment.cuh"

namespace lossd::cuda::hopper {

// A position in the ring of stages.
struct Ring {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void Advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

__device__ __forceinline__ void Feed(Shared& shared, const Maps& maps, const Schedule& schedule) {
  constexpr int kShare = kTileCols / kCluster;  // weight rows that this block loads for both
  constexpr uint32_t kBytes = sizeof shared.hidden[0] + sizeof shared.weight[0];
  constexpr auto kCache = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const int rank = cute::block_rank_in_cluster();
  const int skipped = schedule.first_run * schedule.run_length;
  Ring ring;
  schedule.ForEach(shared, rank == 0, [&](const Work& work) {
    for (int tile = work.first_tile; tile < work.end_tile; ++tile) {
      for (int step = 0; step < schedule.depth_steps; ++step, ring.Advance()) {
        const int part = step < schedule.weight_steps ? 0 : 1;
        const int depth = (step - part * schedule.weight_steps) * kTileDepth;
        shared.empty[ring.stage].wait(ring.phase ^ 1);
        shared.full[ring.stage].arrive_and_expect_tx(kBytes);
        auto* full = reinterpret_cast<uint64_t*>(&shared.full[ring.stage]);
        cute::SM90_TMA_LOAD_2D::copy(&maps.hidden[part], full, kCache, shared.hidden[ring.stage],
                                     depth, work.band * kBandRows + rank * kTileRows);
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(
            &maps.weight[part], full, (1 << kCluster) - 1, kCache,
            shared.weight[ring.stage] + rank * kShare * kTileDepth, depth,
            (tile - skipped) * kTileCols + rank * kShare);
      }
    }
  });
}

// Describes a swizzled, depth-major operand tile to wgmma. Addresses count 16-byte units.
__device__ __forceinline__ uint64_t Describe(const uint16_t* tile) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(tile) >> 4 & 0x3fff;
  descriptor.bitfield.leading_byte_offset_ = 1;
  descriptor.bitfield.stride_byte_offset_ = 1024 >> 4;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  return descriptor;
}

template <DType kType, size_t... kIndex>
__device__ __forceinline__ void MultiplyAdd(uint64_t a, uint64_t b, float (&sums)[kFragment],
                                            bool add, std::index_sequence<kIndex...>) {
  namespace gmma = cute::SM90::GMMA;
  using Instruction =
      std::conditional_t<kType == DType::kBF16,
                         gmma::MMA_64x256x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
                         gmma::MMA_64x256x16_F32F16F16_SS<gmma::Major::K, gmma::Major::K>>;
  Instruction::fma(a, b, sums[kIndex]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Stops the compiler from moving uses of the sums across the asynchronous wgmma.
__device__ __forceinline__ void Pin(float (&sums)[kFragment]) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// In lockstep, both warpgroups would reach their epilogues together and leave the tensor cores
// idle. So the second holds back its last steps of a tile until the first has issued all of its
// own. Each then multiplies during most of the other's epilogue.
class Stagger {
 public:
  __device__ Stagger(int group, int steps) {
    // With fewer steps than stages, the first group could arrive twice before the second waits.
    if (steps < kStages) return;
    leads_ = group == 0;
    if (!leads_) first_held_ = steps - kHeldSteps;
  }

  __device__ void BeforeStep(int step) const {
    if (step == first_held_) cutlass::arch::NamedBarrier::sync(kMathWarps * kWarp, kBarrier);
  }
  __device__ void AfterLastStep() const {
    if (leads_) cutlass::arch::NamedBarrier::arrive(kMathWarps * kWarp, kBarrier);
  }

 private:
  // While it waits, the second group has not yet released the stage before these. One more would
  // leave no stage for the last step, and deadlock.
  static constexpr int kHeldSteps = kStages - 1;
  static constexpr uint32_t kBarrier = 0;  // among those that CUTLASS leaves to its users

  bool leads_ = false;
  int first_held_ = -1;
};

template <DType kType>
__device__ __forceinline__ void MultiplyTile(Shared& shared, Ring& ring, int group, int steps,
                                             float (&sums)[kFragment]) {
  const Stagger stagger(group, steps);
  // Both blocks write into a stage, so each warp tells both when it has finished with it.
  const auto release = [&](int stage) { shared.empty[stage].arrive(Lane(), Lane() < kCluster); };
  int previous = 0;
  Pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.Advance()) {
    const uint64_t a = Describe(shared.hidden[ring.stage] + group * 64 * kTileDepth);
    const uint64_t b = Describe(shared.weight[ring.stage]);
    shared.full[ring.stage].wait(ring.phase);
    stagger.BeforeStep(step);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kTileDepth / 16; ++k) {
      MultiplyAdd<kType>(a + 2 * k, b + 2 * k, sums, step > 0 || k > 0,
                         std::make_index_sequence<kFragment>());
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (step > 0) release(previous);
    previous = ring.stage;
  }
  stagger.AfterLastStep();
  cute::warpgroup_wait<0>();
  Pin(sums);
  release(previous);
}

template <class Epilogue>
__device__ __forceinline__ void Compute(Shared& shared, const Maps& maps, const Schedule& schedule,
                                        const Epilogue& epilogue) {
  // The shuffle tells the compiler that the value is uniform, so descriptors stay scalar.
  const int warp = __shfl_sync(kAllLanes, (threadIdx.x - kWarpgroup) / kWarp, 0);
  const int offset = cute::block_rank_in_cluster() * kTileRows + warp * kStoreRows;
  Ring ring;
  Fragment tile;
  schedule.ForEach(shared, false, [&](const Work& work) {
    TileWriter writer{maps, shared.staging[warp], work.band * kBandRows + offset};
    auto state = epilogue.Begin(writer.first_row + Lane() / 4);
#pragma unroll 1
    for (int index = work.first_tile; index < work.end_tile; ++index) {
      tile.first_col = index * kTileCols;
      epilogue.Prefetch(state, tile.first_col);
      MultiplyTile<Epilogue::kType>(shared, ring, warp / 4, schedule.depth_steps, tile.values);
      epilogue.Consume(state, tile, writer);
    }
    epilogue.End(state, work.run);
  });
  TileWriter::Drain();
}

template <class Epilogue>
__global__ void __cluster_dims__(kCluster) __launch_bounds__(kThreads, 1)
    FusedGemm(const __grid_constant__ Maps maps, const __grid_constant__ Schedule schedule,
              const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(kCluster * kMathWarps);
    }
    for (auto& barrier : shared.announced) barrier.init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == 0) Feed(shared, maps, schedule);
    __syncwarp();
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Compute(shared, maps, schedule, epilogue);
  }
  // Neither block may exit while the other can still signal its barriers.
  cute::cluster_sync();
}

}  // namespace lossd::cuda::hopper
