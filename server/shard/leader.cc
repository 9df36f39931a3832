#include "server/shard/leader.h"

#include <algorithm>

#include "base/fail.h"
#include "kernels/arrays.h"
#include "server/shard/matrix.h"
#include "server/shard/slices.h"
#include "server/shard/steps.h"
#include "wire/heads.h"
#include "wire/tensors.h"

namespace lossd::shard {
namespace {

void Announce(const TensorMap& tensors, google::protobuf::Map<std::string, talk::Input>& inputs) {
  for (const auto& [name, tensor] : tensors) {
    talk::Input& input = inputs[name];
    wire::SetLayout(tensor, *input.mutable_layout());
    if (tensor.slice) input.set_matrix(IdOf(tensor));
    if (!tensor.head) continue;
    talk::Input::Head& head = *input.mutable_head();
    head.set_name(tensor.head->name);
    head.set_logit_scale(tensor.head->logit_scale);
    head.set_softcap(tensor.head->softcap);
    if (tensor.head->bias) wire::SetLayout(*tensor.head->bias, *head.mutable_bias());
  }
}

class LeadingStep : public EngineStep {
 public:
  explicit LeadingStep(Orders& orders) : orders_(orders), id_(orders) {}

  uint64_t id() const { return id_.number(); }
  void SetOwn(std::shared_ptr<EngineStep> own) { own_ = std::move(own); }

  std::vector<std::string> Needs() const override { return own_->Needs(); }

  EngineGradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                           const EngineContext& context) override {
    talk::Order order;
    order.mutable_backward()->set_step(id());
    order.mutable_backward()->set_accept_entries(context.accept_entries);
    Announce(upstream, *order.mutable_backward()->mutable_upstream());
    EngineGradients gradients;
    Tensor* of_head = nullptr;
    const Tensor spread = MakeSpread(orders_, order, [&] {
      gradients = own_->Backward(inputs, upstream, context);
      for (auto& [name, gradient] : gradients.tensors) {
        if (gradient.slice) of_head = &gradient;
      }
      return of_head != nullptr ? *of_head : Tensor();
    });
    if (of_head != nullptr) *of_head = spread;
    return gradients;
  }

 private:
  Orders& orders_;
  Orders::Id id_;
  std::shared_ptr<EngineStep> own_;
};

}  // namespace

bool IsSharded(const Request& request) {
  return std::any_of(request.inputs.begin(), request.inputs.end(),
                     [](const auto& input) { return input.second.slice.has_value(); });
}

Leader::Leader(const Link& listener, const Options& options)
    : group_(options, Admit(listener, options)), orders_(group_) {}

Tensor Leader::Place(Backend& backend, const std::string& name, const Tensor& layout) {
  if (!IsWeight(layout)) return Allocated(backend, layout);
  if (layout.rows() < size()) {
    Refuse("{}.shape: got {}, want at least a row for each of the server's {} ranks", name,
           lossd::Describe(layout.shape), size());
  }
  talk::Order order;
  wire::SetLayout(layout, *order.mutable_allocate());
  return MakeSpread(orders_, order, [&] { return AllocateSlice(group_, backend, layout); });
}

EngineResult Leader::Forward(StepRunner& engine, const Request& request,
                             const EngineContext& context) {
  if (!IsSharded(request)) return engine.Forward(request, context);
  const auto step = std::make_shared<LeadingStep>(orders_);
  talk::Order order;
  order.set_id(step->id());
  talk::Order::Forward& forward = *order.mutable_forward();
  *forward.mutable_loss() = request.loss;
  *forward.mutable_execution() = request.execution;
  if (request.sampling) *forward.mutable_sampling() = *request.sampling;
  Announce(request.inputs, *forward.mutable_inputs());
  for (const auto& [name, dtype] : request.gradients) {
    (*forward.mutable_gradients())[name] = static_cast<int>(dtype);
  }
  forward.set_workspace_bytes(engine.workspace_bytes());

  EngineResult result;
  orders_.ToAll(order, [&] { result = ForwardTogether(group_, engine, request, context); });
  if (result.step) step->SetOwn(std::exchange(result.step, step));
  return result;
}

void Leader::Describe(v1::StatusResponse& status) {
  for (const Member& member : group_.members()) {
    v1::StatusResponse::Rank& rank = *status.add_ranks();
    rank.set_device(member.device);
    rank.set_healthy(watch().Healthy(member.rank));
  }
  for (const auto& [name, traffic] : group_.traffic()) {
    v1::StatusResponse::Collective& collective = *status.add_collectives();
    collective.set_name(name);
    collective.set_calls(traffic.calls);
    collective.set_bytes(traffic.bytes);
  }
}

}  // namespace lossd::shard
