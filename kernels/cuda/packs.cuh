// 16-byte loads and stores of packs. Reading is split in two, so that loads overlap arithmetic.
#pragma once

#include "kernels/matrix.h"

namespace lossd::cuda {

// A pack as it is stored. The second half is used by fp32 only.
struct RawPack {
  uint4 low = {};
  uint4 high = {};
};

// kWhole is the caller's promise that the row consists of whole, aligned packs.
template <bool kWhole>
__device__ __forceinline__ bool IsWholeAndAligned(const Row& row, int first) {
  if (kWhole) return true;
  return first + kPack <= row.cols && reinterpret_cast<uintptr_t>(row.data) % 16 == 0;
}

template <bool kWhole = false>
__device__ __forceinline__ RawPack Fetch(const Row& row, int first) {
  RawPack raw;
  if (first >= row.cols) return raw;
  const bool whole = IsWholeAndAligned<kWhole>(row, first);
  if (row.dtype == DType::kF32) {
    const uint32_t* words = static_cast<const uint32_t*>(row.data) + first;
    const auto at = [&](int i) { return first + i < row.cols ? words[i] : 0u; };
    if (whole)
      return {*reinterpret_cast<const uint4*>(words), *reinterpret_cast<const uint4*>(words + 4)};
    return {{at(0), at(1), at(2), at(3)}, {at(4), at(5), at(6), at(7)}};
  }
  const uint16_t* halves = static_cast<const uint16_t*>(row.data) + first;
  const auto at = [&](int i) -> uint32_t { return first + i < row.cols ? halves[i] : 0u; };
  const auto pair = [&](int i) { return at(i) | at(i + 1) << 16; };
  raw.low =
      whole ? *reinterpret_cast<const uint4*>(halves) : uint4{pair(0), pair(2), pair(4), pair(6)};
  return raw;
}

__device__ __forceinline__ Pack Decode(const RawPack& raw, DType dtype) {
  const uint32_t words[] = {raw.low.x,  raw.low.y,  raw.low.z,  raw.low.w,
                            raw.high.x, raw.high.y, raw.high.z, raw.high.w};
  Pack pack;
  if (dtype == DType::kF32) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] = __uint_as_float(words[i]);
  } else if (dtype == DType::kBF16) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      pack[i] = __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] = FromF16(words[i / 2] >> (i % 2 * 16));
  }
  return pack;
}

__device__ __forceinline__ uint32_t TwoBf16(float low, float high) {
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Streams past the cache, which is better spent on rows that will be read again.
template <bool kWhole>
__device__ __forceinline__ void StorePack(const Row& row, int first, const Pack& pack) {
  if (!IsWholeAndAligned<kWhole>(row, first)) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) row.Set(first + i, pack[i]);
  } else if (row.dtype == DType::kF32) {
    float4* out = reinterpret_cast<float4*>(static_cast<float*>(row.data) + first);
    __stcs(out, float4{pack[0], pack[1], pack[2], pack[3]});
    __stcs(out + 1, float4{pack[4], pack[5], pack[6], pack[7]});
  } else {
    uint4* out = reinterpret_cast<uint4*>(static_cast<uint16_t*>(row.data) + first);
    const auto bf16 = [&](int i) { return TwoBf16(pack[i], pack[i + 1]); };
    const auto f16 = [&](int i) { return TwoF16(pack[i], pack[i + 1]); };
    if (row.dtype == DType::kBF16) {
      __stcs(out, uint4{bf16(0), bf16(2), bf16(4), bf16(6)});
    } else {
      __stcs(out, uint4{f16(0), f16(2), f16(4), f16(6)});
    }
  }
}

}  // namespace lossd::cuda
