// A thread's share of a tile of logits, and the way from there to memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/cuda/hopper/tiles.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/softmax.h"

namespace lossd::cuda::hopper {

inline constexpr int kFragment = 128;

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarp; }

// A [1, V] fp32 vector's 256 values for one tile, spread over a warp.
struct ColumnValues {
  float values[kTileCols / 64][2];

  __device__ __forceinline__ void Load(const Matrix& vector, int first_col) {
#pragma unroll
    for (int i = 0; i < kTileCols / 32; ++i) {
      const int col = first_col + i / 2 * 64 + 2 * Lane() + i % 2;
      values[i / 2][i % 2] = col < vector.cols ? static_cast<const float*>(vector.data)[col] : 0;
    }
  }

  // The value for this thread's column 8 * block + 2 * (lane % 4) + odd. Warp-wide.
  __device__ __forceinline__ float At(int block, int odd) const {
    return __shfl_sync(kAllLanes, values[block / 8][odd], block % 8 * 4 + Lane() % 4);
  }
};

// wgmma's layout: a thread holds two rows, 8 apart, and two columns out of every eight.
// All indices into `values` must be constants after unrolling, or it leaves the registers.
struct Fragment {
  float values[kFragment];
  int first_col;

  // Which of the two rows holds entry i, and its column less thread_col().
  __device__ static constexpr int Half(int i) { return i / 2 % 2; }
  __device__ static constexpr int Offset(int i) { return i / 4 * 8 + i % 2; }
  __device__ int thread_col() const { return first_col + 2 * (Lane() % 4); }

  // Calls function(i, the vector's value at entry i's column) for every entry.
  template <class Function>
  __device__ __forceinline__ void WithColumns(const ColumnValues& vector, Function function) {
#pragma unroll
    for (int pair = 0; pair < kFragment / 2; ++pair) {
      const float value = vector.At(pair / 2, pair % 2);
      function(pair / 2 * 4 + pair % 2, value);
      function(pair / 2 * 4 + pair % 2 + 2, value);
    }
  }

  __device__ __forceinline__ void ToLogits(const LogitOptions& options, ColumnValues& bias) {
    if (options.bias) {
#pragma unroll
      for (auto& pair : bias.values) {
        pair[0] = ClampMasked(pair[0]);
        pair[1] = ClampMasked(pair[1]);
      }
      WithColumns(bias, [&](int i, float value) { values[i] += value; });
    }
    const Transform& transform = options.transform;
    if (transform.capped() && transform.cap <= kLargestQuickCap) return QuickCap(transform);
    transform.Apply(values);
  }

  // tanh x = 1 - 2 / (1 + e^2x). Exponentials and reciprocals are the epilogue's bottleneck, so
  // four entries of a row share one reciprocal, that of their denominators' product. The error is
  // absolute, about 3e-7 of the cap, which for the usual caps is well below that of the tensor
  // cores' sums.
  static constexpr float kLargestQuickCap = 64;
  __device__ __forceinline__ void QuickCap(const Transform& transform) {
    const float exponent = transform.inner * (2 * 1.4426950408889634f);
    const auto denominator = [&](int i) {
      // At 2^30 the tanh is 1, and a product of four is still finite.
      float power = MinKeepingNan(values[i] * exponent, 30);
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
      return 1 + power;
    };
#pragma unroll
    for (int quad = 0; quad < kFragment / 4; ++quad) {
      const int i = quad / 2 * 8 + quad % 2 * 2;  // Entries i, i + 1, i + 4 and i + 5 share a row.
      const float d[] = {denominator(i), denominator(i + 1), denominator(i + 4),
                         denominator(i + 5)};
      const float low = d[0] * d[1];
      const float high = d[2] * d[3];
      float inverse;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(low * high));
      const float of_low = -2 * transform.cap * (inverse * high);
      const float of_high = -2 * transform.cap * (inverse * low);
      values[i] = fmaf(of_low, d[1], transform.cap);
      values[i + 1] = fmaf(of_low, d[0], transform.cap);
      values[i + 4] = fmaf(of_high, d[3], transform.cap);
      values[i + 5] = fmaf(of_high, d[2], transform.cap);
    }
  }

  __device__ __forceinline__ void FillTail(int cols, float value) {
    if (first_col + kTileCols <= cols) return;
    const int left = cols - thread_col();
#pragma unroll
    for (int i = 0; i < kFragment; ++i) values[i] = Offset(i) < left ? values[i] : value;
  }

  // If this thread holds `column` of row `half`, puts `value` there and returns what it held.
  // Otherwise returns 0.
  __device__ __forceinline__ float Exchange(int half, int column, float value) {
    const int offset = column - thread_col();
    float old = 0;
    if (static_cast<unsigned>(offset) < kTileCols && offset % 8 < 2) {
#pragma unroll
      for (int i = 0; i < kFragment; ++i) {
        if (Half(i) != half) continue;
        old = Offset(i) == offset ? values[i] : old;
        values[i] = Offset(i) == offset ? value : values[i];
      }
    }
    return old;
  }

  __device__ __forceinline__ void Divide(int half, float divisor) {
    const float factor = 1 / divisor;
#pragma unroll
    for (int i = 0; i < kFragment; ++i) {
      if (Half(i) == half) values[i] = UnfusedProduct(values[i], factor);
    }
  }

  // Puts `value` in the columns of row `half` whose bits are set in the first row of `bits`.
  __device__ __forceinline__ void Replace(int half, const BitRows& bits, float value) {
    const auto* from = reinterpret_cast<const uint4*>(bits.words + first_col / 32);
    const uint4 low = __ldg(from);
    const uint4 high = __ldg(from + 1);
    uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (uint32_t& word : words) word >>= 2 * (Lane() % 4);
#pragma unroll
    for (int i = 0; i < kFragment; ++i) {
      if (Half(i) != half) continue;
      values[i] = (words[Offset(i) / 32] & 1u << Offset(i) % 32) != 0 ? value : values[i];
    }
  }
};

// Writes a warp's 16 rows of a tile in a 16-bit type. TMA drops what lies outside the matrix.
struct TileWriter {
  const Maps& maps;
  uint16_t (*buffers)[kStoreRows * kStoreCols];
  int first_row;

  // Stores entry(i) for every i. It is called as the stores go, so the two overlap.
  template <DType kType, class Entry>
  __device__ __forceinline__ void Write(int first_col, Entry entry) const {
    const int row = Lane() % 16;
    const bool second = first_col >= maps.second_col;
    const CUtensorMap* map = &maps.out[second ? 1 : 0];
    if (second) first_col -= maps.second_col;
#pragma unroll
    for (int part = 0; part < kTileCols / kStoreCols; ++part) {
      uint32_t words[16];
#pragma unroll
      for (int w = 0; w < 16; ++w) {
        const float low = entry(32 * part + 2 * w);
        const float high = entry(32 * part + 2 * w + 1);
        words[w] = kType == DType::kBF16 ? TwoBf16(low, high) : TwoF16(low, high);
      }
      uint16_t* buffer = buffers[part % 2];
      if (Lane() == 0) cute::tma_store_wait<1>();  // the store before last has left this buffer
      __syncwarp();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int chunk = (2 * k + Lane() / 16) ^ (row % 8);  // the 128-byte swizzle
        cute::SM90_U32x4_STSM_N::copy(
            words[4 * k], words[4 * k + 1], words[4 * k + 2], words[4 * k + 3],
            *reinterpret_cast<cute::uint128_t*>(buffer + row * kStoreCols + chunk * 8));
      }
      cute::tma_store_fence();
      __syncwarp();
      if (Lane() == 0) {
        Store(map, buffer, first_col + part * kStoreCols);
        cute::tma_store_arrive();
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void Drain() {
    if (Lane() == 0) cute::tma_store_wait<0>();
    __syncwarp();
  }

  // CuTe's store takes no cache hint, and the output must not push the operands out of L2.
  __device__ __forceinline__ void Store(const CUtensorMap* map, const uint16_t* buffer,
                                        int col) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%0, {%2, %3}], [%1], %4;" ::"l"(map),
        "r"(cute::cast_smem_ptr_to_uint(buffer)), "r"(col), "r"(first_row),
        "l"(static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST))
        : "memory");
  }
};

}  // namespace lossd::cuda::hopper
