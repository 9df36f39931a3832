// Conversions between float32 and the two 16-bit floats, on the host and on a GPU.
#pragma once

#include <cstring>

#include "base/portable.h"
#include "lossd/dtype.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace lossd {

template <class To, class From>
LOSSD_HD To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

LOSSD_HD float FromBf16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

LOSSD_HD uint16_t ToBf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = BitCast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
#endif
}

LOSSD_HD float FromF16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t magnitude = bits & 0x7fff;
  // Moving the fields into place leaves the value 2^112 too small, subnormals included.
  float value = BitCast<float>(magnitude << 13) * 0x1p112f;
  if (magnitude >= 0x7c00) value = magnitude == 0x7c00 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -value : value;
#endif
}

LOSSD_HD uint16_t ToF16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  if (std::isnan(value)) return 0x7e00;
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<uint32_t>(std::rint(magnitude * 0x1p24f));
  const uint32_t bits = BitCast<uint32_t>(magnitude) - (112u << 23);
  return sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13);
#endif
}

LOSSD_HD uint32_t TwoF16(float low, float high) {
#ifdef __CUDA_ARCH__
  return BitCast<uint32_t>(__floats2half2_rn(low, high));
#else
  return ToF16(low) | uint32_t{ToF16(high)} << 16;
#endif
}

// `value` as it reads back after being stored in a compute type.
LOSSD_HD float RoundTo(DType dtype, float value) {
  if (dtype == DType::kBF16) return FromBf16(ToBf16(value));
  return dtype == DType::kF16 ? FromF16(ToF16(value)) : value;
}

}  // namespace lossd
