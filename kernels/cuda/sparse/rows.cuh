// What the kernels share that give each row to one warp.
#pragma once

#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/warp.cuh"

namespace lossd::cuda {

inline constexpr int kWarps = 8;  // in a block
inline constexpr int kBlock = kWarps * kWarp;

__device__ __forceinline__ int OwnLane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int OwnWarp() { return threadIdx.x / kWarp; }
__device__ __forceinline__ int64_t OwnRow() { return int64_t{blockIdx.x} * kWarps + OwnWarp(); }

// In every lane.
template <class T>
__device__ __forceinline__ T WarpSum(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Of a * scale with b * scale, in every lane.
__device__ __forceinline__ float WarpDot(const Row& a, const Row& b, float scale = 1) {
  float dot = 0;
#pragma unroll 2
  for (int first = OwnLane() * kPack; first < a.cols; first += kWarp * kPack) {
    const Pack x = Decode(Fetch(a, first), a.dtype);
    const Pack y = Decode(Fetch(b, first), b.dtype);
#pragma unroll
    for (int i = 0; i < kPack; ++i) dot += (x[i] * scale) * (y[i] * scale);
  }
  return WarpSum(dot);
}

}  // namespace lossd::cuda
