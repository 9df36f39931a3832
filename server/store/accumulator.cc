#include "server/store/accumulator.h"

#include "base/fail.h"

namespace lossd {

void Accumulator::RequireSameShape(const Tensor& gradient) const {
  if (gradient.packed_rows) Refuse("accumulation.input: got packed rows, want a whole tensor");
  if (terms_ > 0 && gradient.shape != sum_.shape) {
    Refuse("accumulation.input: got a gradient of {}, want {} as in the sum",
           Describe(gradient.shape), Describe(sum_.shape));
  }
  if (terms_ > 0 && gradient.slice != sum_.slice) {
    Refuse("accumulation.input: got another kind of input, want {} as in the sum",
           sum_.slice ? "a head" : "one that is not a head");
  }
}

void Accumulator::Add(Backend& backend, Tensor gradient) {
  RequireSameShape(gradient);
  if (terms_ > 0) {
    AddTo(backend, sum_, gradient);
  } else {
    sum_ =
        gradient.dtype == DType::kF32 ? std::move(gradient) : Total(backend, gradient, DType::kF32);
  }
  ++terms_;
}

Tensor Accumulator::Total(Backend& backend, const Tensor& last, DType dtype) const {
  RequireSameShape(last);
  return SumOf(backend, last, terms_ > 0 ? &sum_ : nullptr, dtype);
}

}  // namespace lossd
