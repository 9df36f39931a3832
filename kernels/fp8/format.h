// The two 8-bit floats, and matrices of them.
#pragma once

#include "kernels/sparse/draw.h"

namespace lossd {

// Values are rounded stochastically, by a dither that is a hash of their place in the matrix. That
// repeats bit for bit, yet leaves the errors unbiased and independent. Rounding to nearest would
// give equal values equal errors of several percent, which add up over the rows of a batch.
template <int kMantissaBits, int kExponentBias>
struct Float8 {
  // The variance of a normal number's rounding, over its square: step^2 / 6, averaged over a binade
  // in which logarithms are uniform.
  static constexpr float kVariance = 0.541f / 6 / (1 << 2 * kMantissaBits);
  static constexpr float kSubnormalStep = 1.0f / (1 << (kExponentBias + kMantissaBits - 1));

  // Four values within the format's range, as a word. Each takes a byte of `dither`.
  LOSSD_HD static uint32_t Encode(float a, float b, float c, float d, uint32_t dither) {
    return HighBytes(a, c, dither) >> 8 | HighBytes(b, d, dither >> 8);
  }

  LOSSD_HD static float Decode(uint32_t byte) {
    return FromF16((byte & 0x80) << 8 | (byte & 0x7f) << kDropped) / kToHalf;
  }

 private:
  // Scaled by the difference of the exponents' biases, an fp16 number has the same fields as the
  // 8-bit one, subnormals included, and `kDropped` more bits of mantissa.
  static constexpr float kToHalf = 1.0f / (1 << (15 - kExponentBias));
  static constexpr int kDropped = 10 - kMantissaBits;

  // Two values, in bytes 1 and 3. The dither is added to the bits that are dropped, and may carry.
  LOSSD_HD static uint32_t HighBytes(float low, float high, uint32_t dither) {
    constexpr uint32_t kBoth = 0x10001;
    const uint32_t halves =
        TwoF16(low * kToHalf, high * kToHalf) + (dither & kBoth * ((1 << kDropped) - 1));
    return (halves & kBoth * 0x8000) | (halves << (8 - kDropped) & kBoth * 0x7f00);
  }
};

using E4M3 = Float8<3, 7>;
using E5M2 = Float8<2, 15>;
inline constexpr float kLargestE4M3 = 448;

// Eight bytes of dither for a place in a matrix.
LOSSD_HD uint64_t DitherAt(uint64_t key, int64_t row, int64_t col) {
  return Stir(key, static_cast<uint64_t>(row) << 32 | static_cast<uint64_t>(col));
}

// FP8 GEMMs want every dimension that is contiguous in whole multiples of this.
inline constexpr int kFp8Alignment = 16;

struct alignas(kFp8Alignment) SixteenBytes {
  uint32_t words[4];
};

// Row-major, in either format. Rows are aligned, and zeros pad them to `depth()`. A default one is
// absent, and so is every part of it.
struct Fp8Matrix {
  uint8_t* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;

  // Rows start on 128-byte lines.
  static constexpr int64_t StrideFor(int64_t cols) { return RoundUp(cols, 128); }

  LOSSD_HD explicit operator bool() const { return data != nullptr; }
  LOSSD_HD int64_t depth() const { return RoundUp(cols, kFp8Alignment); }
  Fp8Matrix Rows(int64_t first, int64_t count) const {
    return *this ? Fp8Matrix{data + first * stride, count, cols, stride} : Fp8Matrix{};
  }
  // `first` must be aligned, and so must `count` unless it reaches the end.
  Fp8Matrix Cols(int64_t first, int64_t count) const {
    return *this ? Fp8Matrix{data + first, rows, count, stride} : Fp8Matrix{};
  }

  template <class Words>
  LOSSD_HD Words& At(int64_t row, int64_t col) const {
    return *reinterpret_cast<Words*>(data + row * stride + col);
  }
};

// out = scale * tail * operand^T, plus out itself with `accumulate`.
struct Fp8Gemm {
  Fp8Matrix tail;     // [M, K] e5m2
  Fp8Matrix operand;  // [N rounded up to kFp8Alignment, K] e4m3
  Matrix out;         // [M, N] fp32 or fp16, in a Scratch, whose padding takes the extra columns
  float scale = 1;
  bool accumulate = false;
};

}  // namespace lossd
