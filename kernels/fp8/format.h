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

  // `value` must be within the format's range. Only the low byte of `dither` counts.
  LOSSD_HD static uint32_t Encode(float value, uint32_t dither) {
    const auto bits = BitCast<uint32_t>(value * Power(kExponentBias - 127));
    const uint32_t carried = bits + ((2 * (dither & 0xff) + 1) << (kShift - 9));
    return (bits >> 24 & 0x80) | (carried >> kShift & 0x7f);
  }

  LOSSD_HD static float Decode(uint32_t byte) {
    return BitCast<float>((byte & 0x80) << 24 | (byte & 0x7f) << kShift) *
           Power(127 - kExponentBias);
  }

 private:
  // Scaled by the difference of the exponents' biases, an fp32 number has the same fields as the
  // 8-bit one, subnormals included, and this many more bits of mantissa.
  static constexpr int kShift = 23 - kMantissaBits;

  LOSSD_HD static float Power(int exponent) {
    return BitCast<float>(static_cast<uint32_t>(127 + exponent) << 23);
  }
};

using E4M3 = Float8<3, 7>;
using E5M2 = Float8<2, 15>;
inline constexpr float kLargestE4M3 = 448;

// A byte of dither for each column of the pack that begins at `col`.
LOSSD_HD uint64_t DitherAt(uint64_t key, int64_t row, int64_t col) {
  return Stir(key, static_cast<uint64_t>(row) << 32 | static_cast<uint64_t>(col));
}

// FP8 GEMMs want every dimension that is contiguous in whole multiples of this.
inline constexpr int kFp8Alignment = 16;

// Row-major, in either format. Rows are aligned, and zeros pad them to `depth()`.
struct Fp8Matrix {
  uint8_t* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;

  // Rows start on 128-byte lines.
  static int64_t StrideFor(int64_t cols) { return RoundUp(cols, 128); }

  LOSSD_HD int64_t depth() const { return RoundUp(cols, kFp8Alignment); }
  Fp8Matrix Rows(int64_t first, int64_t count) const {
    return {data + first * stride, count, cols, stride};
  }
  // `first` must be aligned, and so must `count` unless it reaches the end.
  Fp8Matrix Cols(int64_t first, int64_t count) const { return {data + first, rows, count, stride}; }

  template <class Words>
  LOSSD_HD Words& At(int64_t row, int64_t col) const {
    return *reinterpret_cast<Words*>(data + row * stride + col);
  }
};

// out = tail * operand^T, plus out itself with `accumulate`.
struct Fp8Gemm {
  Fp8Matrix tail;     // [M, K] e5m2
  Fp8Matrix operand;  // [N rounded up to kFp8Alignment, K] e4m3
  Matrix out;         // [M, N] fp32, in a Scratch, whose padding takes the extra columns
  bool accumulate = false;
};

}  // namespace lossd
