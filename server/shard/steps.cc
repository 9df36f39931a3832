#include "server/shard/steps.h"

#include <algorithm>

#include "engine/losses/roles.h"
#include "kernels/arrays.h"
#include "server/shard/slices.h"

namespace lossd::shard {
namespace {

// The first rows are scored while later pieces arrive.
constexpr int64_t kPieceBytes = 64 << 20;

// Broadcasts the leader's copies of a call's tensors, except the heads, which are already spread.
// Construction starts it, smallest tensor first and the large ones piece by piece in turn.
class InputBroadcast {
 public:
  InputBroadcast(Group& group, Backend& backend, const TensorMap& tensors) : backend_(backend) {
    std::vector<std::pair<std::string, Tensor>> all;
    for (const auto& [name, tensor] : tensors) {
      if (!tensor.slice) all.emplace_back(name, OnDevice(backend, tensor));
      if (tensor.head && tensor.head->bias) all.emplace_back(name, *tensor.head->bias);
    }
    std::stable_sort(all.begin(), all.end(), [](const auto& a, const auto& b) {
      return a.second.bytes() < b.second.bytes();
    });
    group.votes.Barrier("broadcast");
    for (int64_t at = 0; !all.empty() && at < all.back().second.bytes(); at += kPieceBytes) {
      for (const auto& [name, tensor] : all) {
        const int64_t bytes = std::min(kPieceBytes, tensor.bytes() - at);
        if (bytes <= 0) continue;
        pieces_[name].push_back(group.communicator.Broadcast(backend, tensor.owner,
                                                             BytesOf(tensor).subspan(at, bytes)));
      }
    }
  }

  void Await(const std::string& name, int64_t bytes) const {
    const auto found = pieces_.find(name);
    if (found == pieces_.end() || bytes == 0) return;
    const int64_t needed = std::min(CeilDiv(bytes, kPieceBytes), std::ssize(found->second));
    backend_.WaitFor(*found->second[needed - 1]);
  }

 private:
  Backend& backend_;
  std::map<std::string, std::vector<std::shared_ptr<const Event>>> pieces_;
};

// Distillation compares two models column by column, and the teacher's vocabulary may be padded.
void AlignTeacher(Group& group, Backend& backend, const Roles& roles, TensorMap& inputs) {
  const auto student = inputs.find(roles.model.weight);
  const auto teacher = inputs.find(roles.other.weight);
  if (student == inputs.end() || teacher == inputs.end()) return;
  if (!student->second.slice || !teacher->second.slice) return;
  if (teacher->second.rows() <= student->second.rows()) return;
  teacher->second = Reshard(group, backend, teacher->second, student->second.rows());
}

EngineContext Sharded(EngineContext context, Group& group) {
  context.await = nullptr;
  context.streamed = false;
  context.communicator = &group.communicator;
  context.votes = &group.votes;
  return context;
}

// One rank's share of an open step. It keeps the broadcast inputs for Backward.
class RankStep : public EngineStep {
 public:
  RankStep(Group& group, std::shared_ptr<EngineStep> step, TensorMap inputs)
      : group_(group), step_(std::move(step)), inputs_(std::move(inputs)) {}

  std::vector<std::string> Needs() const override { return {}; }

  EngineGradients Backward(const TensorMap& /*inputs*/, const TensorMap& upstream,
                           const EngineContext& context) override {
    const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
    const InputBroadcast broadcast(group_, *backend, upstream);
    group_.communicator.Join(*backend);
    return step_->Backward(inputs_, upstream, Sharded(context, group_));
  }

 private:
  Group& group_;
  std::shared_ptr<EngineStep> step_;
  TensorMap inputs_;
};

}  // namespace

EngineResult ShardedForward(Group& group, StepRunner& engine, Request request,
                            EngineContext context) {
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  AlignTeacher(group, *backend, RolesOf(request.loss), request.inputs);
  const InputBroadcast broadcast(group, *backend, request.inputs);
  context = Sharded(std::move(context), group);
  if (group.rank > 0)
    context.await = [&](const std::string& name, int64_t bytes) { broadcast.Await(name, bytes); };
  EngineResult result = engine.Forward(request, context);
  group.communicator.Join(*backend);
  if (result.step) {
    result.step = std::make_shared<RankStep>(group, result.step, std::move(request.inputs));
  }
  return result;
}

}  // namespace lossd::shard
