// Appends a tile's logits that reach their row's floor to the row's list of candidates.
#pragma once

#include "kernels/cuda/hopper/fragment.cuh"
#include "kernels/sets/top.h"

namespace lossd::cuda::hopper {

// Reserve asks for places in the lists, and Write fills them. Other work belongs in between, as the
// answer takes as long as a twentieth of the tile's GEMM.
struct TileCandidates {
  // A part is half of a thread's entries in one row: a word of flags.
  static constexpr int kParts = 4;
  static constexpr int kPartSize = kFragment / kParts;

  uint32_t found[kParts];
  int starts[2];

  // Entry `k` of a part, and its column less thread_col().
  __device__ static constexpr int Entry(int part, int k) {
    return part % 2 * 2 * kPartSize + k / 2 * 4 + part / 2 * 2 + k % 2;
  }
  __device__ static int Offset(int part, int k) { return Fragment::Offset(Entry(part, k)); }

  __device__ __forceinline__ int Count(int half) const {
    return __popc(found[2 * half]) + __popc(found[2 * half + 1]);
  }

  // The thread holds `row` and `row + 8`.
  __device__ __forceinline__ void Reserve(const Fragment& z, const float (&floors)[2],
                                          const CandidateLists& lists, int64_t row) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      found[part] = 0;
#pragma unroll
      for (int k = 0; k < kPartSize; ++k) {
        if (z.values[Entry(part, k)] >= floors[part / 2]) found[part] |= 1u << k;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      starts[half] = Count(half) > 0 ? atomicAdd(lists.counts + row + 8 * half, Count(half)) : 0;
    }
  }

  // Registers cannot be indexed by the flags, so each part goes through `room`, the warp's own
  // 4 KiB of shared memory.
  __device__ __forceinline__ void Write(const Fragment& z, const CandidateLists& lists, int64_t row,
                                        int first_token, void* room) const {
    auto* quads = static_cast<float4*>(room) + Lane();
    const int token = first_token + z.thread_col();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int half = part / 2;
      if (found[part] == 0 || starts[half] + Count(half) > lists.capacity) continue;
#pragma unroll
      for (int k = 0; k < kPartSize; k += 4) {
        quads[k / 4 * kWarp] = {z.values[Entry(part, k)], z.values[Entry(part, k + 1)],
                                z.values[Entry(part, k + 2)], z.values[Entry(part, k + 3)]};
      }
      Candidate* out = lists.lists + (row + 8 * half) * lists.capacity + starts[half] +
                       (part % 2 == 1 ? __popc(found[2 * half]) : 0);
#pragma unroll 1
      for (uint32_t left = found[part]; left != 0; left &= left - 1) {
        const int k = __ffs(left) - 1;
        *out++ = {(&quads[k / 4 * kWarp].x)[k % 4], token + Offset(part, k)};
      }
    }
    __syncwarp();
  }
};

}  // namespace lossd::cuda::hopper
