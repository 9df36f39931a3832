// Element types, and conversions between the three that kernels compute with.
#pragma once

#include <cstring>

#include "kernels/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace lossd {

// The values are those of DType in tensor.proto.
enum class DType : int32_t { kF32 = 1, kF16, kBF16, kF64, kI64, kI32, kI16, kI8, kU8, kBool };

LOSSD_HD constexpr bool IsCompute(DType dtype) { return dtype <= DType::kBF16; }
LOSSD_HD constexpr bool IsFloat(DType dtype) { return dtype <= DType::kF64; }

LOSSD_HD constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kF64:
    case DType::kI64:
      return 8;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kF16:
    case DType::kBF16:
    case DType::kI16:
      return 2;
    default:
      return 1;
  }
}

// PyTorch's name for the type.
inline const char* NameOf(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64", "int64",
                                    "int32",   "int16",   "int8",     "uint8",   "bool"};
  return kNames[static_cast<int>(dtype) - 1];
}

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

// `value` as it reads back after being stored in a compute type.
LOSSD_HD float RoundTo(DType dtype, float value) {
  if (dtype == DType::kBF16) return FromBf16(ToBf16(value));
  return dtype == DType::kF16 ? FromF16(ToF16(value)) : value;
}

}  // namespace lossd
