// The GPU's Team (see rows/team.h): a block, or from sm_90 on a cluster of blocks.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/warp.cuh"

namespace lossd::cuda {

inline constexpr int kMaxTeamBlocks = 8;

// A team serves one row, so each Reduce runs once and its shared memory is never reused.
template <bool kWhole>
class Team {
 public:
  static constexpr bool kWholePacks = kWhole;

  // With `prefetch`, the first pass asks L2 for the whole row at once.
  __device__ Team(int blocks, bool prefetch)
      : blocks_(blocks), block_(blockIdx.x % blocks), prefetch_(prefetch) {
    // A block's shared memory may be written only once that block has started.
    if (blocks_ > 1) SyncBlocks();
  }

  __device__ bool leader() const { return rank() == 0; }

  __device__ static Pack Load(const Row& row, int first) {
    return row.data != nullptr ? Decode(Fetch<kWhole>(row, first), row.dtype) : Pack{};
  }
  __device__ static void Store(const Row& row, int first, const Pack& pack) {
    StorePack<kWhole>(row, first, pack);
  }

  template <class Function>
  __device__ __forceinline__ void Visit(int width, const Row& a, const Row& b, Function function) {
    if (prefetch_) {
      Prefetch(a);
      Prefetch(b);
      prefetch_ = false;
    }
    const int step = size() * kPack;
    int first = rank() * kPack;
    RawPack next_a = Fetch<kWhole>(a, first);
    RawPack next_b = Fetch<kWhole>(b, first);
#pragma unroll 1
    for (; first < width; first += step) {
      Pack x = Decode(next_a, a.dtype);
      Pack y = Decode(next_b, b.dtype);
      next_a = Fetch<kWhole>(a, first + step);
      next_b = Fetch<kWhole>(b, first + step);
      function(first, x, y);
    }
  }

  template <class State, class Function>
  __device__ __forceinline__ State Reduce(int width, const Row& a, const Row& b,
                                          Function function) {
    State state;
    Visit(width, a, b, [&](int first, Pack& x, Pack& y) { function(state, first, x, y); });

    // Raw bytes, because shared variables cannot have initialisers.
    __shared__ alignas(16) char storage[(kWarp + kMaxTeamBlocks + 1) * sizeof(State)];
    State* of_warp = reinterpret_cast<State*>(storage);
    State* of_block = of_warp + kWarp;
    State* total = of_block + kMaxTeamBlocks;
    const bool first_warp = threadIdx.x < kWarp;

    MergeLanes(state);
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = state;
    __syncthreads();
    if (first_warp) {
      state = threadIdx.x < blockDim.x / kWarp ? of_warp[threadIdx.x] : State{};
      MergeLanes(state);
    }
    if (blocks_ > 1) {
      if (threadIdx.x == 0) Broadcast(of_block + block_, state);
      SyncBlocks();
      if (first_warp) {
        state = threadIdx.x < blocks_ ? of_block[threadIdx.x] : State{};
        MergeLanes<kMaxTeamBlocks>(state);
      }
    }
    if (threadIdx.x == 0) *total = state;
    __syncthreads();
    return *total;
  }

 private:
  __device__ int rank() const { return block_ * blockDim.x + threadIdx.x; }
  __device__ int size() const { return blocks_ * blockDim.x; }

  __device__ void Prefetch(const Row& row) const {
    constexpr int kLine = 128;
    const int64_t bytes = int64_t{row.cols} * (row.dtype == DType::kF32 ? 4 : 2);
    for (int64_t at = rank() * kLine; at < bytes; at += size() * kLine) {
      PrefetchToL2(static_cast<const char*>(row.data) + at);
    }
  }

  __device__ static void SyncBlocks() {
#if __CUDA_ARCH__ >= 900
    cooperative_groups::this_cluster().sync();
#endif
  }

  // Writes `slot` in every block of the team.
  template <class State>
  __device__ void Broadcast([[maybe_unused]] State* slot,
                            [[maybe_unused]] const State& state) const {
#if __CUDA_ARCH__ >= 900
    for (int block = 0; block < blocks_; ++block) {
      *cooperative_groups::this_cluster().map_shared_rank(slot, block) = state;
    }
#endif
  }

  int blocks_;
  int block_;
  bool prefetch_;
};

}  // namespace lossd::cuda
