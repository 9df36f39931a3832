#include "lossd/gradient_sum.h"

#include "client/cpp/remote_step.h"

namespace lossd {

Gradients GradientSum::Add(Step& step, const std::string& input, const TensorMap& inputs,
                           const TensorMap& upstream, const Context& context) {
  return Run(step, input, std::nullopt, inputs, upstream, context);
}

Gradients GradientSum::Collect(Step& step, const std::string& input, DType dtype,
                               const TensorMap& inputs, const TensorMap& upstream,
                               const Context& context) {
  return Run(step, input, dtype, inputs, upstream, context);
}

void GradientSum::Release() {
  if (const auto connection = std::move(connection_)) connection->ReleaseAccumulator(id_);
}

void GradientSum::Discard() {
  Release();
  terms_ = 0;
  lost_ = false;
}

Gradients GradientSum::Run(Step& step, const std::string& input, std::optional<DType> collect,
                           const TensorMap& inputs, const TensorMap& upstream,
                           const Context& context) {
  const auto refuse_lost = [&](const char* cause) {
    Fail(Code::kFailedPrecondition,
         "{}: the sum of {} gradients was lost, as {}; clear all gradients, and repeat the "
         "micro-batches",
         input, terms_, cause);
  };
  auto* remote = dynamic_cast<RemoteStep*>(&step);
  if (remote == nullptr || remote->HeadOf(input).empty()) {
    Refuse("input: got '{}', want a weight of a step on a server", input);
  }
  if (lost_) refuse_lost("an earlier call failed");
  const auto accumulation_for = [&](const std::shared_ptr<Connection>& connection) {
    if (terms_ == 0) {
      Release();  // An earlier attempt may have got through.
      connection_ = connection;
      id_ = connection->NewId();
      head_ = remote->HeadOf(input);
    }
    if (connection != connection_) refuse_lost("the server or the connection has changed");
    if (head_ != remote->HeadOf(input)) refuse_lost("the weight changed before it was collected");
    v1::Accumulation accumulation;
    accumulation.set_accumulator(id_);
    accumulation.set_input(input);
    accumulation.set_terms(terms_);
    if (collect) accumulation.set_collect(static_cast<v1::DType>(*collect));
    return accumulation;
  };
  try {
    Gradients gradients = remote->Backward(inputs, upstream, context, accumulation_for);
    terms_ = collect ? 0 : terms_ + 1;
    if (collect) connection_ = nullptr;
    return gradients;
  } catch (...) {
    Release();
    lost_ = terms_ > 0;
    throw;
  }
}

}  // namespace lossd
