// The Backward call.

#include "engine/losses/registry.h"
#include "server/rpc/handlers/handlers.h"
#include "server/rpc/handlers/passes.h"
#include "server/rpc/tensor_transfer.h"

namespace lossd {
namespace {

// Takes a step out of the lease, receives the upstream gradients, computes, and sends the gradients
// or adds one to a sum. The step ends with this call, unless the server refuses it as overloaded.
class BackwardHandler {
 public:
  BackwardHandler(ServerCall& call, BackwardStream& stream)
      : call_(call),
        stream_(stream),
        begin_(call.ReadBegin(stream)),
        lease_(call.server.leases.Find(call.tenant, begin_.lease())),
        open_(lease_->steps.Find(begin_.step())),
        announced_(wire::AllOf(begin_.upstream())) {}

  void Run() {
    Admit();
    TensorSender sender(call_, *lease_, begin_.route());
    TensorReceiver receiver(call_, *lease_, announced_, begin_.route());
    receiver.AnnounceTransfer(stream_);
    receiver.Finish(stream_);
    call_.EndStage(&CallRecord::receive_seconds);
    ComputeAndReply(receiver.incoming().tensors(), sender);
  }

 private:
  void RequireOpen(bool is_open) const {
    if (is_open) return;
    Fail(Code::kNotFound, "step: got {}, want one that is still open", begin_.step());
  }

  // The step stays in the lease until the call is admitted. Were it taken out and put back after an
  // overload, a release that came in between would miss it.
  void Admit() {
    RequireOpen(open_ != nullptr);
    call_.record.loss = NameOf(open_->request.loss);
    call_.record.run = open_->run;
    Admission& admission = call_.server.admission;
    Deadlocks& deadlocks = call_.server.deadlocks;
    try {
      const int64_t bytes = wire::DeclaredBytes(announced_);
      slot_ = admission.Call(call_.tenant);
      // Small upstream gradients are free, so that a tenant at its limit can finish its steps.
      const int64_t charged = bytes > wire::kLanesFromBytes ? bytes : 0;
      if (charged > 0) {
        upstream_charge_ = deadlocks.Guard(lease_.get(), {charged},
                                           [&] { return admission.Bytes(call_.tenant, charged); });
      }
      if (begin_.has_accumulation()) {
        sum_.emplace(begin_.accumulation(), *open_, lease_->sums, [&](int64_t size) {
          return deadlocks.Guard(lease_.get(), {charged + size},
                                 [&] { return admission.LastingBytes(call_.tenant, size); });
        });
      }
    } catch (const Error& error) {
      if (!error.overloaded()) lease_->steps.Take(begin_.step());
      throw;
    }
    RequireOpen(lease_->steps.Take(begin_.step()) == open_);
  }

  const std::string& hidden_input() const { return open_->loss->task().model.hidden; }

  BackwardSettings SettingsFor(const TensorSender& sender) const {
    const std::string& summed = begin_.accumulation().input();
    int64_t reply_bytes = 0;
    std::map<std::string, int64_t> sizes;
    for (const auto& [name, dtype] : open_->request.gradients) {
      sizes[name] = open_->GradientBytes(name, dtype);
      if (!sum_ || name != summed) reply_bytes += sizes[name];
    }
    BackwardSettings settings;
    // Blocks of the hidden gradient cannot leave early if a sum will change them afterwards.
    settings.streamed =
        call_.server.group == nullptr && sender.ByLanes(reply_bytes) && summed != hidden_input();
    settings.accept_entries = begin_.accept_entries() && open_->sampled && !sum_;
    // With a sum or with entries, the reply's tensors are not the ones that `sizes` describes.
    if (!sum_ && !settings.accept_entries) settings.place = sender.InRegion(sizes);
    return settings;
  }

  void ComputeAndReply(const TensorMap& upstream, TensorSender& sender) {
    EngineGradients gradients;
    BackwardSettings settings = SettingsFor(sender);
    if (sum_) settings.then = [&](Backend& backend) { sum_->Apply(backend, gradients.tensors); };
    const PendingWork running = RunBackward(call_, *open_, upstream, settings, gradients);
    // If no gradient goes inside the result message, that can leave now. The client then allocates
    // the gradients while they are being computed.
    const bool reply_early = settings.streamed || sender.has_region();
    if (!reply_early) running.Wait();

    v1::BackwardResponse response;
    v1::BackwardResponse::Result& reply = *response.mutable_result();
    *reply.mutable_report() = gradients.report;
    sender.Add(gradients.tensors, *reply.mutable_gradients(), reply_early, hidden_input());
    if (const uint64_t transfer = sender.Begin()) reply.set_transfer(transfer);
    ServerCall::Write(stream_, response);
    for (const Milestone& milestone : gradients.milestones) {
      milestone.event->Wait();
      sender.Release(milestone.input, milestone.bytes);
    }
    running.Wait();
    call_.EndStage(&CallRecord::compute_seconds);
    sender.Finish(stream_);
    RecordBackward(call_, *open_, gradients.report);
    call_.WriteStages(stream_);
  }

  ServerCall& call_;
  BackwardStream& stream_;
  const v1::BackwardRequest::Begin begin_;
  const std::shared_ptr<Lease> lease_;
  const std::shared_ptr<OpenStep> open_;  // null if the lease has no such step
  const wire::Announced announced_;       // points into begin_
  Charge slot_;
  Charge upstream_charge_;
  std::optional<SumUpdate> sum_;
};

}  // namespace

void ServeBackward(ServerCall& call, BackwardStream& stream) {
  BackwardHandler(call, stream).Run();
}

}  // namespace lossd
