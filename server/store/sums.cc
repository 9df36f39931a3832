#include "server/store/sums.h"

#include <absl/cleanup/cleanup.h>

#include "base/fail.h"

namespace lossd {

SumUpdate::SumUpdate(const v1::Accumulation& accumulation, const OpenStep& open, IdMap<Sum>& sums,
                     const std::function<Charge(int64_t)>& charge)
    : accumulation_(accumulation), sums_(sums), sum_(sums.Find(accumulation.accumulator())) {
  if (accumulation.accumulator() == 0)
    Refuse("accumulation.accumulator: got 0, want a number above it");
  if (!open.request.gradients.contains(accumulation.input())) {
    Refuse("accumulation.input: got '{}', want one that has a gradient", accumulation.input());
  }
  if (accumulation.has_collect() && !IsCompute(static_cast<DType>(accumulation.collect()))) {
    Refuse("accumulation.collect: got {}, want float32, float16 or bfloat16",
           NameOf(static_cast<DType>(accumulation.collect())));
  }
  if (!sum_ && accumulation.terms() != 0) {
    Fail(Code::kNotFound, Reason::kAccumulatorNotFound,
         "accumulator: got {}, want one that holds a sum", accumulation.accumulator());
  }
  if (!sum_) {
    sum_ = std::make_shared<Sum>();
    sum_->charge = charge(open.GradientBytes(accumulation.input(), DType::kF32));
    sums.Insert(accumulation.accumulator(), sum_);
  }
  const bool acquired = !sum_->in_use.exchange(true);
  absl::Cleanup release_if_refused = [&] {
    if (acquired) sum_->in_use = false;
  };
  if (!acquired || sums.Find(accumulation.accumulator()) != sum_) {
    Fail(Code::kFailedPrecondition, "accumulator: got {}, which another call is using",
         accumulation.accumulator());
  }
  if (sum_->accumulator.terms() != accumulation.terms()) {
    Fail(Code::kFailedPrecondition, "accumulation.terms: got {}, but the sum has {}",
         accumulation.terms(), sum_->accumulator.terms());
  }
  std::move(release_if_refused).Cancel();
}

SumUpdate::~SumUpdate() {
  if (collected_ || sum_->accumulator.terms() == 0) sums_.Take(accumulation_.accumulator());
  sum_->in_use = false;
}

void SumUpdate::Apply(Backend& backend, TensorMap& gradients) {
  Tensor own = std::move(gradients.extract(accumulation_.input()).mapped());
  if (!accumulation_.has_collect()) return sum_->accumulator.Add(backend, std::move(own));
  gradients[accumulation_.input()] =
      sum_->accumulator.Total(backend, own, static_cast<DType>(accumulation_.collect()));
  collected_ = true;
}

}  // namespace lossd
