// Views of device memory in a compute type. They own nothing.
#pragma once

#include "base/float16.h"

namespace lossd {

// Kernels walk a row in packs of eight columns: 16 bytes of a 16-bit type.
inline constexpr int kPack = 8;

struct Pack {
  float values[kPack];
  LOSSD_HD float& operator[](int i) { return values[i]; }
  LOSSD_HD float operator[](int i) const { return values[i]; }
};

// Columns past `cols` read as 0 and ignore writes, so a default Row stands for an absent input.
struct Row {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int cols = 0;

  LOSSD_HD float Get(int col) const {
    if (col >= cols) return 0;
    if (dtype == DType::kF32) return static_cast<const float*>(data)[col];
    const uint16_t bits = static_cast<const uint16_t*>(data)[col];
    return dtype == DType::kBF16 ? FromBf16(bits) : FromF16(bits);
  }

  LOSSD_HD void Set(int col, float value) const {
    if (col >= cols) return;
    if (dtype == DType::kF32) {
      static_cast<float*>(data)[col] = value;
    } else {
      static_cast<uint16_t*>(data)[col] = dtype == DType::kBF16 ? ToBf16(value) : ToF16(value);
    }
  }
};

// Row-major. A default Matrix is absent, and so is every part of it.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // elements from one row to the next

  LOSSD_HD explicit operator bool() const { return data != nullptr; }

  // Whether it is absent, or of this type with rows of whole 16-byte-aligned packs.
  bool InWholePacksOf(DType type) const {
    return data == nullptr || (dtype == type && cols % kPack == 0 && stride % kPack == 0 &&
                               reinterpret_cast<uintptr_t>(data) % 16 == 0);
  }

  LOSSD_HD Matrix Rows(int64_t first, int64_t count) const {
    return data != nullptr ? Matrix{At(first * stride), dtype, count, cols, stride} : Matrix{};
  }
  LOSSD_HD Matrix Cols(int64_t first, int64_t count) const {
    return data != nullptr ? Matrix{At(first), dtype, rows, count, stride} : Matrix{};
  }
  LOSSD_HD Row operator[](int64_t row) const {
    const bool present = data != nullptr;
    return {present ? At(row * stride) : nullptr, dtype, present ? static_cast<int>(cols) : 0};
  }
  LOSSD_HD void* At(int64_t element) const {
    return static_cast<char*>(data) + element * (dtype == DType::kF32 ? 4 : 2);
  }
};

// What scoring keeps for Backward: the first columns of a [rows, V] matrix, or all of them. They
// may lie in two allocations, so that one can be freed before the other. Absent if `first` is.
struct Kept {
  Matrix first;
  Matrix second;  // the columns that follow, or absent; `first` then ends on a whole pack

  // NOLINTNEXTLINE(google-explicit-constructor): one matrix is the usual case.
  LOSSD_HD Kept(const Matrix& low = {}, const Matrix& high = {}) : first(low), second(high) {}

  LOSSD_HD explicit operator bool() const { return static_cast<bool>(first); }
  LOSSD_HD int64_t cols() const { return first.cols + second.cols; }
  LOSSD_HD Kept Rows(int64_t from, int64_t count) const {
    return {first.Rows(from, count), second.Rows(from, count)};
  }

  // Calls function(part, its first column) for each part that is present.
  template <class Function>
  void ForEachPart(Function function) const {
    if (first) function(first, int64_t{0});
    if (second) function(second, first.cols);
  }
};

// Scratch rows start on 128-byte lines, which the fast matrix kernels need for any vocabulary.
LOSSD_HD constexpr int64_t PaddedStride(int64_t cols) { return RoundUp(cols, 64); }

}  // namespace lossd
