// The Compute call: both passes of a step, with every tensor inside the two messages.

#include "engine/losses/registry.h"
#include "server/rpc/handlers/admit.h"
#include "server/rpc/handlers/handlers.h"
#include "server/rpc/handlers/passes.h"
#include "server/rpc/handlers/shard_call.h"

namespace lossd {
namespace {

TensorMap OnesForLoss(const TensorMap& outputs) {
  const auto loss = outputs.find("loss");
  if (loss == outputs.end()) {
    Refuse("upstream: got nothing, want a gradient for an output");
  }
  const std::vector<double> ones(Elements(loss->second.shape), 1);
  return {{"loss", HostTensor(DType::kF32, loss->second.shape, ones)}};
}

void RequireInline(const wire::Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.streamed()) Refuse("{}.streamed: got true, want inline data in Compute", name);
  }
}

// Needs no lease, as nothing of the step outlives the call.
class ComputeHandler {
 public:
  ComputeHandler(ServerCall& call, const v1::ComputeRequest& request, v1::ComputeResponse& response,
                 ShardCall& shard)
      : call_(call), request_(request), response_(response), shard_(shard) {}

  void Run() {
    call_.server.leases.RefuseIfDraining();
    RefuseMalformed(request_);
    RequireInline(request_.call().inputs());
    RequireInline(request_.upstream());
    const Charge slot = call_.server.admission.Call(call_.tenant);
    wire::Announced announced;
    const auto open = AdmitStep(call_, request_.call(), nullptr, announced);
    const wire::Incoming inputs(announced, call_.backend(), nullptr, nullptr,
                                call_.server.HeadPlacer(), HeadInputs(open->request.loss));
    const wire::Incoming upstream(wire::AllOf(request_.upstream()), call_.backend());
    for (const auto& [name, tensor] : inputs.tensors()) open->request.inputs[name] = tensor;
    call_.record.received_bytes = inputs.landed_bytes() + upstream.landed_bytes();
    call_.EndStage(&CallRecord::receive_seconds);

    EngineResult result;
    EngineGradients gradients;
    RunForward(call_, *open, /*streamed=*/false, nullptr, result).Wait();
    result.scores->RethrowFailure();
    call_.EndStage(&CallRecord::compute_seconds);
    shard_.Finish(*open, result);
    if (open->step) {
      const TensorMap flowing =
          request_.upstream().empty() ? OnesForLoss(result.outputs) : upstream.tensors();
      RunBackward(call_, *open, flowing, {}, gradients).Wait();
      call_.EndStage(&CallRecord::compute_seconds);
    }
    Reply(result, gradients);
    RecordForward(call_, *open, result);
    shard_.Record(*open);
    RecordBackward(call_, *open, gradients.report);
  }

 private:
  void Reply(const EngineResult& result, const EngineGradients& gradients) {
    AddInline(result.outputs, *response_.mutable_outputs());
    AddInline(gradients.tensors, *response_.mutable_gradients());
    FillReport(result, response_);
    v1::Report& report = *response_.mutable_report();
    if (gradients.report.has_sampling()) {
      *report.mutable_sampling() = gradients.report.sampling();
      report.set_plan(gradients.report.plan());
    }
    if (gradients.report.has_fp8()) {
      *report.mutable_fp8() = gradients.report.fp8();
      report.set_plan(gradients.report.plan());
    }
    call_.EndStage(&CallRecord::send_seconds);
    *report.mutable_stages() = call_.stages();
  }

  void AddInline(const TensorMap& tensors, wire::Tensors& messages) {
    for (const auto& [name, tensor] : tensors) {
      call_.record.sent_bytes += request_.as_values() ? 8 * Elements(tensor.shape) : tensor.bytes();
      if (call_.record.sent_bytes > wire::kMaxMessageBytes) {
        Fail(Code::kResourceExhausted,
             "Compute: the reply would have over {} bytes; use Forward and Backward",
             wire::kMaxMessageBytes);
      }
      wire::SetInline(tensor, call_.backend(), messages[name], request_.as_values());
    }
  }

  ServerCall& call_;
  const v1::ComputeRequest& request_;
  v1::ComputeResponse& response_;
  ShardCall& shard_;
};

}  // namespace

void ServeCompute(ServerCall& call, const v1::ComputeRequest& request,
                  v1::ComputeResponse& response) {
  ShardCall shard(call, request.call());
  shard.Run([&] { ComputeHandler(call, request, response, shard).Run(); });
}

}  // namespace lossd
