// The weight and the hidden states in e4m3, as the tail's two GEMMs read them.
#pragma once

#include "engine/scorers/bound_model.h"
#include "kernels/fp8/operand.h"

namespace lossd {

// An Fp8Matrix that owns its memory, unless that is lent to it.
struct Fp8Scratch : Fp8Matrix {
  Fp8Scratch() = default;
  explicit Fp8Scratch(const Fp8Matrix& lent) : Fp8Matrix(lent) {}
  Fp8Scratch(Backend& backend, int64_t height, int64_t width)
      : Fp8Matrix{nullptr, height, width, StrideFor(width)},
        buffer(backend.Allocate(height * stride)) {
    data = static_cast<uint8_t*>(buffer->data());
  }

  Buffer buffer;
};

// How an operand is rounded. It holds no reference to the operand, and so may outlive a pass.
class OperandScales {
 public:
  // The weight is centred. A row of the logits' gradient sums to about 0, so what all tokens have
  // in common cancels in the hidden gradient, and its rounding would not.
  static OperandScales OfWeight(const BoundModel& model);
  // `rows` are hidden states, each times its row's factor.
  static OperandScales OfHidden(Backend& backend, const Term& rows, int64_t count);

  FeatureScales features() const {
    return {table_.Rows(0, 1), table_.Rows(1, 1), table_.Rows(2, 1)};
  }
  // [1, rows]: see OperandNoise. The weight's is bf16, and the hidden states' fp32.
  const Matrix& noise() const { return noise_; }

  // Both are transposed: [features, count].
  Fp8Scratch QuantiseWeight(const BoundModel& model, int64_t first_col, int64_t count) const;
  Fp8Scratch QuantiseHidden(Backend& backend, const Term& rows, int64_t first_row) const;

 private:
  OperandScales(Backend& backend, const Term& rows, int64_t count, bool centres, DType noise_type);

  Fp8Scratch Quantise(Backend& backend, const Term& rows, int64_t count, uint64_t key,
                      int64_t first_row) const;

  Scratch table_;
  Scratch noise_;
};

}  // namespace lossd
