#include "engine/group/step.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "engine/group/agreement.h"
#include "engine/group/communicator.h"
#include "engine/group/shards.h"
#include "kernels/arrays.h"

namespace lossd {
namespace {

// Joins a call's context to the other ranks', for one pass.
class GroupPass {
 public:
  GroupPass(const Context& given, GroupVotes& votes, const Shards& shards)
      : communicator(*given.vocab_group, votes, given.placement, shards.owners), context{given} {
    votes.set_leader(shards.widest);
    context.communicator = &communicator;
    context.votes = &votes;
  }

  GroupCommunicator communicator;
  EngineContext context;
};

// This rank's rows, as a slice of the whole head. GroupCommunicator explains an empty shard's row.
Tensor AsSlice(Backend& backend, Tensor weight, const ShardedHead& head) {
  weight.shape[0] = head.vocab;
  weight.slice = head.slice;
  if (head.slice.rows > 0) return weight;
  weight.slice = {0, 1};
  weight = Allocated(backend, weight);
  backend.Zero(weight.data, weight.held_bytes());
  return weight;
}

// The rows of `slice` in a whole bias [V] or adapter [V, r], or all rows of a rank's own, as one
// line.
Matrix LineOf(Tensor tensor, std::optional<Slice> slice = std::nullopt) {
  const int64_t width = tensor.shape.size() == 1 ? 1 : tensor.cols();
  tensor.shape = {Elements(tensor.shape)};
  const Matrix line = MatrixOf(tensor);
  return slice ? line.Cols(slice->first * width, slice->rows * width) : line;
}

// The engine reads the bias and the adapter of targets that other ranks own. The result is fp32.
Tensor Whole(Backend& backend, Communicator& ranks, const Tensor& own, const ShardedHead& head) {
  Shape shape = own.shape;
  shape[0] = head.vocab;
  Tensor whole = Allocated(backend, {DType::kF32, shape});
  backend.Zero(whole.data, whole.bytes());
  if (head.slice.rows > 0) CopyRows(backend, LineOf(whole, head.slice), LineOf(own));
  ranks.Sum(backend, whole.owner, {static_cast<float*>(whole.data), whole.bytes() / sizeof(float)});
  ranks.Join(backend);
  return whole;
}

// A stream on which the host can read a tensor while the caller's stream goes on.
std::unique_ptr<Backend> OpenReader(Device device) {
  static Mutex mutex;
  static std::map<Device, void*> streams;
  const MutexLock lock(mutex);
  if (!streams.contains(device)) streams[device] = CreateStream(device);
  return OpenBackend({device, streams.at(device)});
}

// Wraps the engine's step, which sees slices of whole heads, and whole biases and adapters.
class GroupStep : public EngineStep {
 public:
  GroupStep(std::shared_ptr<EngineStep> step, Shards shards, TensorMap wholes,
            std::map<std::string, DType> own_gradients)
      : step_(std::move(step)),
        shards_(std::move(shards)),
        wholes_(std::move(wholes)),
        own_gradients_(std::move(own_gradients)) {}

  std::vector<std::string> Needs() const override {
    std::vector<std::string> names = step_->Needs();
    std::erase_if(names, [this](const std::string& name) { return wholes_.contains(name); });
    return names;
  }

  using EngineStep::Backward;
  EngineGradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                           const EngineContext& context) override {
    if (context.vocab_group == nullptr) {
      Refuse("vocab_group: got none in Backward, want the group of Forward");
    }
    GroupVotes votes(*context.vocab_group);
    GroupPass pass(context, votes, shards_);
    EngineGradients gradients;
    votes.Together([&] {
      const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
      const std::shared_ptr<const Event> upstream_ready = backend->Record();
      gradients = step_->Backward(AsInForward(*backend, inputs), upstream, pass.context);
      KeepOwnRows(*backend, gradients.tensors);
      RequireSameUpstream(votes, upstream, backend->device(), *upstream_ready);
    });
    return gradients;
  }

 private:
  TensorMap AsInForward(Backend& backend, TensorMap inputs) const {
    for (const auto& [name, whole] : wholes_) inputs[name] = whole;
    for (const ShardedHead& head : shards_.heads) {
      const auto found = inputs.find(head.names.weight);
      if (found == inputs.end()) continue;
      const Shape& shape = found->second.shape;
      if (shape.size() != 2 || shape[0] != head.slice.rows) {
        Refuse("{}.shape: got {} in Backward, want {} rows as in Forward", head.names.weight,
               Describe(shape), head.slice.rows);
      }
      found->second = AsSlice(backend, found->second, head);
    }
    return inputs;
  }

  void KeepOwnRows(Backend& backend, TensorMap& gradients) const {
    const auto& [names, slice, vocab] = shards_.heads.front();
    if (const auto found = gradients.find(names.weight); found != gradients.end()) {
      found->second.shape[0] = slice.rows;
      found->second.slice = std::nullopt;
    }
    for (const auto& [name, dtype] : own_gradients_) {
      Tensor& whole = gradients.at(name);
      Shape shape = whole.shape;
      shape[0] = slice.rows;
      const Tensor own = Allocated(backend, {dtype, shape});
      if (slice.rows > 0) CopyRows(backend, LineOf(own), LineOf(whole, slice));
      whole = own;
    }
  }

  // Otherwise the hidden gradient would add up parts of different losses. This comes last, and
  // reads on another stream, so that the device has its GEMMs to run meanwhile.
  void RequireSameUpstream(GroupVotes& votes, const TensorMap& upstream, Device device,
                           const Event& ready) const {
    const std::unique_ptr<Backend> reader = OpenReader(device);
    reader->WaitFor(ready);
    Facts facts{{"backward", fmt::format("the call with hash {:016x}", shards_.digest)}};
    for (const auto& [name, tensor] : upstream) {
      facts["the gradient of " + name] = Fingerprint(*reader, OnHost(*reader, tensor));
    }
    const std::vector<std::string> all =
        votes.AllGather("backward", std::to_string(DigestOf(facts)));
    if (std::ranges::count(all, all.front()) < std::ssize(all)) {
      RefuseDifference(votes, facts, "each must compute the same loss from the whole outputs");
    }
  }

  const std::shared_ptr<EngineStep> step_;
  const Shards shards_;
  const TensorMap wholes_;  // biases and adapters
  // The types in which the caller wants its rows of their gradients.
  const std::map<std::string, DType> own_gradients_;
};

}  // namespace

EngineResult ForwardOverGroup(StepRunner& runner, const Request& request, const Context& context) {
  GroupVotes votes(*context.vocab_group);
  EngineResult result;
  votes.Together([&] {
    const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
    const Shards shards = AgreeOnShards(request, *backend, *context.vocab_group, votes);
    GroupPass pass(context, votes, shards);

    Request sliced = request;
    if (shards.mixed_kernels && sliced.execution.kernels() == v1::Execution::BEST) {
      sliced.execution.set_kernels(v1::Execution::BLAS);
    }
    TensorMap wholes;
    std::map<std::string, DType> own_gradients;
    for (const ShardedHead& head : shards.heads) {
      Tensor& weight = sliced.inputs.at(head.names.weight);
      weight = AsSlice(*backend, weight, head);
      for (const std::string& name : {head.names.bias, head.names.adapter()}) {
        const auto own = sliced.inputs.find(name);
        if (own == sliced.inputs.end()) continue;
        own->second = wholes[name] = Whole(*backend, pass.communicator, own->second, head);
        const auto wanted = sliced.gradients.find(name);
        if (wanted != sliced.gradients.end() && IsCompute(wanted->second)) {
          own_gradients[name] = std::exchange(wanted->second, DType::kF32);
        }
      }
    }

    result = runner.Forward(sliced, pass.context);
    if (result.step) {
      result.step = std::make_shared<GroupStep>(result.step, shards, wholes, own_gradients);
    }
  });
  return result;
}

}  // namespace lossd
