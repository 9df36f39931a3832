#include "server/rpc/handlers/shard_call.h"

#include "engine/sequence_group/share.h"

namespace lossd {
namespace {

constexpr size_t kLongestGroupName = 128;

// Passes the gradient of the whole loss on to the step that scored this shard's rows.
class ServedShardStep : public EngineStep {
 public:
  ServedShardStep(std::shared_ptr<EngineStep> scoring, ScoreGradients gradients)
      : scoring_(std::move(scoring)), gradients_(std::move(gradients)) {}

  std::vector<std::string> Needs() const override { return scoring_->Needs(); }

  EngineGradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                           const EngineContext& context) override {
    // A sharded server broadcasts these, and its ranks expect them on the device.
    TensorMap of_scores = gradients_.Upstream(upstream, context.placement);
    const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
    for (auto& [name, tensor] : of_scores) tensor = OnDevice(*backend, tensor);
    return scoring_->Backward(inputs, of_scores, context);
  }

 private:
  const std::shared_ptr<EngineStep> scoring_;
  const ScoreGradients gradients_;
};

}  // namespace

void ShardCall::Check() const {
  const v1::Shard& shard = message_.shard();
  const int64_t most = call_.server.admission.limits().queue;
  if (shard.size() < 1) Refuse("shard.size: got {}, want 1 or more", shard.size());
  if (shard.size() > most) {
    Fail(Code::kResourceExhausted,
         "--max-queue: the {} shards of a group wait together, above this server's limit of {}",
         shard.size(), most);
  }
  if (!shard.has_rank() || shard.rank() < 0 || shard.rank() >= shard.size()) {
    Refuse("shard.rank: got {}, want a number in [0, {})",
           shard.has_rank() ? std::to_string(shard.rank()) : "nothing", shard.size());
  }
  if (!(shard.timeout_seconds() > 0 && shard.timeout_seconds() <= kLongestShardTimeout)) {
    Refuse("shard.timeout_seconds: got {}, want a number in (0, {}]", shard.timeout_seconds(),
           kLongestShardTimeout);
  }
  if (message_.scores_only()) Refuse("scores_only: got true, want false beside `shard`");
}

void ShardCall::Run(const std::function<void()>& handler) {
  if (!message_.has_shard()) return handler();
  const v1::Shard& shard = message_.shard();
  if (shard.group().empty() || shard.group().size() > kLongestGroupName) {
    Refuse("shard.group: got {} bytes, want 1 to {}", shard.group().size(), kLongestGroupName);
  }
  try {
    Check();
    handler();
  } catch (const Error& error) {
    // After these two the client sends its call again, so the others go on waiting.
    const bool will_repeat = error.overloaded() || error.code() == Code::kNotFound;
    if (!met_ && !will_repeat) call_.server.shards.Abort(call_.tenant, shard, error);
    throw;
  }
}

void ShardCall::Finish(OpenStep& open, EngineResult& result) {
  if (!message_.has_shard()) return;
  ShareOptions options{.served = !open.repeat};
  for (const auto& [name, tensor] : message_.inputs()) {
    if (tensor.has_head()) options.head_ids[name] = tensor.head();
  }
  const std::string share = MakeShare(open.request, result.outputs, call_.backend(), options);
  met_ = true;
  const v1::Shard& shard = message_.shard();
  const std::shared_ptr<const WholeLoss> whole =
      call_.server.shards.Meet(call_.tenant, shard, share, [&] { return call_.cancelled(); });
  call_.EndStage(&CallRecord::queue_seconds);

  result.outputs = whole->outputs();
  training_ = whole->TrainingOf(shard.rank());
  if (open.step) {
    open.step = std::make_shared<ServedShardStep>(open.step, whole->GradientsOf(shard.rank()));
  }
}

void ShardCall::Record(const OpenStep& open) const {
  if (!training_) return;
  call_.server.Observe(open.run, *training_, {call_.tenant, open.rank, call_.record.request_id});
}

}  // namespace lossd
