#include "server/rpc/summing.h"

#include "base/fail.h"

namespace lossd {

Summing::Summing(const v1::Accumulation& order, const OpenStep& open, Lease& lease,
                 Admission& admission)
    : order_(order), lease_(lease), sum_(lease.sums.Find(order.accumulator())) {
  if (order.accumulator() == 0) Refuse("accumulation.accumulator: got 0, want a number above it");
  if (!open.request.gradients.contains(order.input())) {
    Refuse("accumulation.input: got '{}', want one that has a gradient", order.input());
  }
  if (order.has_collect() && !IsCompute(static_cast<DType>(order.collect()))) {
    Refuse("accumulation.collect: got {}, want float32, float16 or bfloat16",
           NameOf(static_cast<DType>(order.collect())));
  }
  if (!sum_ && order.terms() != 0) {
    Fail(Code::kNotFound, Reason::kAccumulatorNotFound,
         "accumulator: got {}, want one that holds a sum", order.accumulator());
  }
  if (!sum_) {
    sum_ = std::make_shared<Sum>();
    sum_->charge =
        admission.LastingBytes(lease.tenant, open.GradientBytes(order.input(), DType::kF32));
    lease.sums.Insert(order.accumulator(), sum_);
  }
  lock_ = std::unique_lock(sum_->busy, std::try_to_lock);
  if (!lock_ || lease.sums.Find(order.accumulator()) != sum_) {
    Fail(Code::kFailedPrecondition, "accumulator: got {}, which another call is using",
         order.accumulator());
  }
  if (sum_->accumulator.terms() != order.terms()) {
    Fail(Code::kFailedPrecondition, "accumulation.terms: got {}, but the sum has {}", order.terms(),
         sum_->accumulator.terms());
  }
}

Summing::~Summing() {
  if (collected_ || sum_->accumulator.terms() == 0) lease_.sums.Take(order_.accumulator());
}

void Summing::Apply(Backend& backend, TensorMap& gradients) {
  Tensor own = std::move(gradients.extract(order_.input()).mapped());
  if (!order_.has_collect()) return sum_->accumulator.Add(backend, std::move(own));
  gradients[order_.input()] =
      sum_->accumulator.Total(backend, own, static_cast<DType>(order_.collect()));
  collected_ = true;
}

}  // namespace lossd
