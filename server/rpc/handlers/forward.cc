// The Forward call.

#include <absl/cleanup/cleanup.h>

#include "engine/losses/roles.h"
#include "server/rpc/handlers/admit.h"
#include "server/rpc/handlers/handlers.h"
#include "server/rpc/handlers/passes.h"
#include "server/rpc/handlers/shard_call.h"
#include "server/rpc/tensor_transfer.h"

namespace lossd {
namespace {

// Admits a step, receives its inputs, computes, and sends the outputs. If gradients are wanted and
// the whole reply went out, the step stays in the lease for its Backward.
class ForwardHandler {
 public:
  ForwardHandler(ServerCall& call, ForwardStream& stream, const v1::ForwardRequest::Begin& begin,
                 ShardCall& shard)
      : call_(call),
        stream_(stream),
        begin_(begin),
        shard_(shard),
        lease_(call.server.leases.FindForNewWork(call.tenant, begin_.lease())),
        slot_(call.server.admission.Call(call.tenant)),
        open_(Admit()),
        sender_(call, *lease_, begin_.route()),
        receiver_(call, *lease_, announced_, begin_.route(), HeadInputs(open_->request.loss)) {}

  void Run() {
    for (const auto& [name, tensor] : receiver_.incoming().tensors()) {
      open_->request.inputs[name] = tensor;
    }
    receiver_.AnnounceTransfer(stream_);
    EngineResult result;
    ReceiveAndCompute(result);
    shard_.Finish(*open_, result);
    Reply(result);
  }

 private:
  std::shared_ptr<OpenStep> Admit() {
    const int64_t most_steps = call_.server.admission.limits().steps;
    if (!begin_.call().gradients().empty() && lease_->steps.size() >= most_steps) {
      Fail(Code::kResourceExhausted,
           "--max-steps: {} steps wait for their Backward, which is the limit; is a list keeping "
           "losses that still have their graphs?",
           most_steps);
    }
    return AdmitStep(call_, begin_.call(), lease_.get(), announced_);
  }

  // Inputs that come by lanes are scored block by block as they land. A pass that stalls is run
  // again in the same blocks, so the bits do not depend on the network's timing.
  void ReceiveAndCompute(EngineResult& result) {
    const bool streamed = receiver_.transfer() != 0 && call_.server.group == nullptr;
    std::optional<PendingWork> running;
    try {
      call_.EndStage(&CallRecord::receive_seconds);
      if (streamed) running.emplace(RunForward(call_, *open_, true, &receiver_.incoming(), result));
    } catch (const InputStall&) {
      // The pass starts again below, once all inputs are here.
    }
    receiver_.Finish(stream_);
    if (!running) {
      call_.EndStage(&CallRecord::receive_seconds);
      running.emplace(RunForward(call_, *open_, streamed, nullptr, result));
    }
    if (result.ready) {
      open_->ahead.emplace(std::move(*running));
      result.ready->Wait();
    } else {
      running->Wait();
    }
    result.scores->RethrowFailure();
    call_.EndStage(&CallRecord::compute_seconds);
  }

  void Reply(const EngineResult& result) {
    v1::ForwardResponse response;
    v1::ForwardResponse::Result& reply = *response.mutable_result();
    FillReport(result, reply);
    for (const auto& [name, tensor] : open_->request.inputs) {
      if (tensor.head) (*reply.mutable_heads())[name] = tensor.head->id;
    }
    sender_.Add(result.outputs, *reply.mutable_outputs(), /*stream=*/false, "");
    if (const uint64_t transfer = sender_.Begin()) reply.set_transfer(transfer);
    if (open_->step) reply.set_step(StoreStep());
    absl::Cleanup drop_step = [&] { lease_->steps.Take(reply.step()); };
    ServerCall::Write(stream_, response);
    sender_.Finish(stream_);
    RecordForward(call_, *open_, result);
    shard_.Record(*open_);
    call_.WriteStages(stream_);
    // A client that gave up may have released the step before it was stored, and will not again.
    call_.CheckCancelled();
    std::move(drop_step).Cancel();
  }

  // Returns the step's id: the client's choice, if it made one.
  uint64_t StoreStep() {
    if (begin_.step() == 0) return lease_->steps.Add(open_);
    if (!lease_->steps.Insert(begin_.step(), open_)) {
      Refuse("step: got {}, want a number that is not in use", begin_.step());
    }
    return begin_.step();
  }

  ServerCall& call_;
  ForwardStream& stream_;
  const v1::ForwardRequest::Begin& begin_;
  ShardCall& shard_;
  const std::shared_ptr<Lease> lease_;
  const Charge slot_;
  wire::Announced announced_;  // points into begin_
  const std::shared_ptr<OpenStep> open_;
  TensorSender sender_;
  TensorReceiver receiver_;
};

}  // namespace

void ServeForward(ServerCall& call, ForwardStream& stream) {
  const v1::ForwardRequest::Begin begin = call.ReadBegin(stream);
  ShardCall shard(call, begin.call());
  shard.Run([&] { ForwardHandler(call, stream, begin, shard).Run(); });
}

}  // namespace lossd
