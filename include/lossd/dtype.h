// Element types.
#pragma once

#include <cstdint>

namespace lossd {

// The values are those of DType in tensor.proto.
enum class DType : int32_t { kF32 = 1, kF16, kBF16, kF64, kI64, kI32, kI16, kI8, kU8, kBool };

// The types that hidden states and heads may have.
constexpr bool IsCompute(DType dtype) { return dtype <= DType::kBF16; }
constexpr bool IsFloat(DType dtype) { return dtype <= DType::kF64; }

constexpr int SizeOf(DType dtype) {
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

}  // namespace lossd
