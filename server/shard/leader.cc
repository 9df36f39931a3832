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

void Announce(const TensorMap& tensors,
              google::protobuf::Map<std::string, control::Input>& inputs) {
  for (const auto& [name, tensor] : tensors) {
    control::Input& input = inputs[name];
    wire::SetLayout(tensor, *input.mutable_layout());
    if (tensor.slice) input.set_matrix(IdOf(tensor));
    if (!tensor.head) continue;
    control::Input::Head& head = *input.mutable_head();
    head.set_name(tensor.head->name);
    head.set_logit_scale(tensor.head->logit_scale);
    head.set_softcap(tensor.head->softcap);
    if (tensor.head->bias) wire::SetLayout(*tensor.head->bias, *head.mutable_bias());
  }
}

// The step that the service holds. Its Backward commands the followers to run theirs, and
// destroying it releases theirs.
class LeaderStep : public EngineStep {
 public:
  explicit LeaderStep(CommandQueue& commands) : commands_(commands), id_(commands) {}

  uint64_t id() const { return id_.number(); }
  void SetOwn(std::shared_ptr<EngineStep> own) { own_ = std::move(own); }

  std::vector<std::string> Needs() const override { return own_->Needs(); }

  EngineGradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                           const EngineContext& context) override {
    control::Command command;
    command.mutable_backward()->set_step(id());
    command.mutable_backward()->set_accept_entries(context.accept_entries);
    Announce(upstream, *command.mutable_backward()->mutable_upstream());
    EngineGradients gradients;
    Tensor* of_head = nullptr;
    const Tensor spread = MakeSpread(commands_, command, [&] {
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
  CommandQueue& commands_;
  CommandQueue::Id id_;
  std::shared_ptr<EngineStep> own_;
};

}  // namespace

bool IsSharded(const Request& request) {
  return std::any_of(request.inputs.begin(), request.inputs.end(),
                     [](const auto& input) { return input.second.slice.has_value(); });
}

Leader::Leader(const Link& listener, const Options& options)
    : group_(options, Admit(listener, options)), commands_(group_) {}

Tensor Leader::Place(Backend& backend, const std::string& name, const Tensor& layout) {
  if (!IsWeight(layout)) return Allocated(backend, layout);
  if (layout.rows() < size()) {
    Refuse("{}.shape: got {}, want at least a row for each of the server's {} ranks", name,
           lossd::Describe(layout.shape), size());
  }
  control::Command command;
  wire::SetLayout(layout, *command.mutable_allocate());
  return MakeSpread(commands_, command, [&] { return AllocateSlice(group_, backend, layout); });
}

EngineResult Leader::Forward(StepRunner& engine, const Request& request,
                             const EngineContext& context) {
  if (!IsSharded(request)) return engine.Forward(request, context);
  const auto step = std::make_shared<LeaderStep>(commands_);
  control::Command command;
  command.set_id(step->id());
  control::Command::Forward& forward = *command.mutable_forward();
  *forward.mutable_loss() = request.loss;
  *forward.mutable_execution() = request.execution;
  if (request.sampling) *forward.mutable_sampling() = *request.sampling;
  if (request.fp8) *forward.mutable_fp8() = *request.fp8;
  forward.set_scores_only(request.scores_only);
  Announce(request.inputs, *forward.mutable_inputs());
  for (const auto& [name, dtype] : request.gradients) {
    (*forward.mutable_gradients())[name] = static_cast<int>(dtype);
  }
  forward.set_workspace_bytes(engine.workspace_bytes());

  EngineResult result;
  commands_.ToAll(command, [&] { result = ShardedForward(group_, engine, request, context); });
  if (result.step) step->SetOwn(std::exchange(result.step, step));
  return result;
}

void Leader::Describe(v1::StatusResponse& status) {
  for (const Peer& peer : group_.control.peers()) {
    v1::StatusResponse::Rank& rank = *status.add_ranks();
    rank.set_device(peer.device);
    rank.set_healthy(watchdog().Healthy(peer.rank));
  }
  for (const auto& [name, traffic] : group_.communicator.traffic()) {
    v1::StatusResponse::Collective& collective = *status.add_collectives();
    collective.set_name(name);
    collective.set_calls(traffic.calls);
    collective.set_bytes(traffic.bytes);
  }
}

}  // namespace lossd::shard
