// Forward, Backward and Compute.

#include "engine/losses/registry.h"
#include "engine/planner/execution.h"
#include "server/rpc/running.h"
#include "server/rpc/service.h"
#include "server/rpc/summing.h"

namespace lossd {
namespace {

template <class Message>
void FillReport(const EngineResult& result, Message& message) {
  *message.mutable_report() = result.report;
  message.mutable_warnings()->Assign(result.warnings.begin(), result.warnings.end());
}

template <class Response, class Request>
void NameTransfer(ServerStream<Response, Request>& stream, const Reception& reception) {
  if (reception.transfer() == 0) return;
  Response response;
  response.set_transfer(reception.transfer());
  ServerCall::Write(stream, response);
}

template <class Response, class Request>
void WriteStages(ServerStream<Response, Request>& stream, const ServerCall& call) {
  Response response;
  *response.mutable_stages() = call.stages();
  // Goes out with the status.
  stream.WriteLast(response, {});
}

TensorMap OnesForLoss(const Task& task) {
  const auto loss = task.outputs.find("loss");
  if (loss == task.outputs.end()) {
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

}  // namespace

std::shared_ptr<OpenStep> Service::Admit(ServerCall& call, const v1::Call& message,
                                         const lossd::Lease* lease, wire::Announced& announced) {
  call.record.loss = NameOf(message.loss());
  call.record.run = message.run();
  auto open = std::make_shared<OpenStep>();
  open->run = message.run();
  open->repeat = message.repeat();
  Request& request = open->request;
  request = {.loss = message.loss(), .inputs = {}, .execution = message.execution()};
  if (message.has_sampling()) request.sampling = message.sampling();
  std::map<std::string, Tensor> to_convert;
  for (const auto& [name, tensor] : message.inputs()) {
    const bool has_bytes = tensor.has_data() || tensor.values_size() > 0 || tensor.streamed();
    if (has_bytes || (!tensor.has_head() && !tensor.has_named_head())) {
      announced[name] = &tensor;
      request.inputs[name] = wire::LayoutOf(name, tensor);
      continue;
    }
    const HeadPtr head = tensor.has_named_head() ? named_.Find(call.tenant, tensor.named_head())
                                                 : cache_.Use(call.tenant, tensor.head(), lease);
    if (!head) Fail(Code::kNotFound, "{}.head: got '{}', want a stored head", name, tensor.head());
    if (tensor.has_head() && head->id != tensor.head()) {
      Fail(Code::kFailedPrecondition, "{}: head '{}' has been replaced since this step's Forward",
           name, tensor.named_head());
    }
    open->heads.push_back(head);
    Tensor& input = request.inputs[name] = head->weight;
    const auto dtype = static_cast<DType>(tensor.dtype());
    if (!tensor.has_named_head() || !tensor.has_dtype() || dtype == input.dtype) continue;
    to_convert[name] = input;
    input.dtype = dtype;
    CheckWeight(input);
  }
  for (const auto& [name, gradient] : message.gradients()) {
    const bool own = !gradient.has_dtype() && request.inputs.contains(name);
    request.gradients[name] =
        own ? request.inputs[name].dtype : static_cast<DType>(gradient.dtype());
  }

  int64_t bytes = wire::DeclaredBytes(announced);
  for (const auto& [name, weight] : to_convert) bytes += request.inputs[name].bytes();
  admission_.CheckInputs(request.inputs, HeadInputs(request.loss));
  std::set<HeadPtr> cached(open->heads.begin(), open->heads.end());
  std::erase_if(cached, [](const HeadPtr& head) { return head->weight.head != nullptr; });
  int64_t cached_bytes = 0;
  for (const HeadPtr& head : cached) cached_bytes += head->weight.bytes();
  open->charges = {admission_.Bytes(call.tenant, bytes, cached_bytes)};
  for (const HeadPtr& head : cached) open->charges.push_back(admission_.Pinned(call.tenant, *head));
  // A group runs one step at a time.
  const bool express = group_ == nullptr && IsSmall(request, express_.engine().workspace_bytes());
  open->worker = express ? &express_ : &worker_;
  for (const auto& [name, weight] : to_convert) {
    Tensor& input = request.inputs[name];
    input = SumOf(call.backend(), weight, nullptr, input.dtype);
    input.head = weight.head;
    call.backend().Synchronize();
  }
  return open;
}

void Service::NoteForward(ServerCall& call, OpenStep& open, const EngineResult& result) {
  if (!open.repeat) {
    v1::Training training = result.loss->Observe(*result.scores);
    training.set_evaluation(open.request.gradients.empty());
    Observe(call.tenant, open.run, training);
  }
  const std::lock_guard lock(mutex_);
  ++activity_[call.tenant].forwards;
  activity_[call.tenant].tokens += call.record.tokens;
}

void Service::NoteBackward(const OpenStep& open, const v1::Report& report) {
  if (report.has_sampling()) telemetry_.ObserveSampling(open.run, report.sampling());
}

grpc::Status Service::Compute(Rpc* rpc, const v1::ComputeRequest* request,
                              v1::ComputeResponse* response) {
  return Handle("Compute", *rpc, [&](ServerCall& call) {
    RefuseMalformed(*request);
    RequireInline(request->call().inputs());
    RequireInline(request->upstream());
    const Charge slot = admission_.Call(call.tenant);
    wire::Announced announced;
    const auto open = Admit(call, request->call(), nullptr, announced);
    const wire::Incoming inputs(announced, call.backend(), nullptr, nullptr, PlaceIn(group_),
                                HeadInputs(open->request.loss));
    const wire::Incoming upstream(wire::AllOf(request->upstream()), call.backend());
    for (const auto& [name, tensor] : inputs.tensors()) open->request.inputs[name] = tensor;
    call.record.received_bytes = inputs.landed_bytes() + upstream.landed_bytes();
    call.EndStage(&CallRecord::receive_seconds);

    EngineResult result;
    EngineGradients gradients;
    RunForward(call, *open, false, nullptr, result).Wait();
    call.EndStage(&CallRecord::compute_seconds);
    if (open->step) {
      const TensorMap flowing =
          request->upstream().empty() ? OnesForLoss(open->loss->task()) : upstream.tensors();
      RunBackward(call, *open, flowing, false, gradients).Wait();
      call.EndStage(&CallRecord::compute_seconds);
    }
    const auto fill = [&](const TensorMap& tensors, wire::Tensors& messages) {
      for (const auto& [name, tensor] : tensors) {
        call.record.sent_bytes +=
            request->as_values() ? 8 * Elements(tensor.shape) : tensor.bytes();
        if (call.record.sent_bytes > wire::kMaxMessageBytes) {
          Fail(Code::kResourceExhausted,
               "Compute: the reply would have over {} bytes; use Forward and Backward",
               wire::kMaxMessageBytes);
        }
        wire::SetInline(tensor, call.backend(), messages[name], request->as_values());
      }
    };
    fill(result.outputs, *response->mutable_outputs());
    fill(gradients.tensors, *response->mutable_gradients());
    FillReport(result, *response);
    if (gradients.report.has_sampling()) {
      *response->mutable_report()->mutable_sampling() = gradients.report.sampling();
      response->mutable_report()->set_plan(gradients.report.plan());
    }
    call.EndStage(&CallRecord::send_seconds);
    *response->mutable_report()->mutable_stages() = call.stages();
    NoteForward(call, *open, result);
    NoteBackward(*open, gradients.report);
  });
}

grpc::Status Service::Forward(Rpc* rpc,
                              ServerStream<v1::ForwardResponse, v1::ForwardRequest>* stream) {
  return Handle("Forward", *rpc, [&](ServerCall& call) {
    const auto begin = call.ReadBegin(*stream);
    const auto lease = leases_.Find(call.tenant, begin.lease());
    const Charge slot = admission_.Call(call.tenant);
    if (!begin.call().gradients().empty() && lease->steps.size() >= admission_.limits().steps) {
      Fail(Code::kResourceExhausted,
           "--max-steps: {} steps wait for their Backward, which is the limit; is a list keeping "
           "losses that still have their graphs?",
           admission_.limits().steps);
    }
    wire::Announced announced;
    const auto open = Admit(call, begin.call(), lease.get(), announced);
    Delivery delivery(call, *lease, begin.route());
    Reception reception(call, *lease, announced, begin.route(), HeadInputs(open->request.loss));
    for (const auto& [name, tensor] : reception.incoming().tensors()) {
      open->request.inputs[name] = tensor;
    }
    NameTransfer(*stream, reception);

    // Blocks of rows are the same whether or not they overlap the transfer, and so are the bits.
    const bool in_blocks = reception.transfer() != 0 && group_ == nullptr;
    EngineResult result;
    std::optional<Awaited> running;
    try {
      call.EndStage(&CallRecord::receive_seconds);
      if (in_blocks) running.emplace(RunForward(call, *open, true, &reception.incoming(), result));
    } catch (const Starved&) {
      // It starts again once all is here.
    }
    reception.Finish(*stream);
    if (!running) {
      call.EndStage(&CallRecord::receive_seconds);
      running.emplace(RunForward(call, *open, in_blocks, nullptr, result));
    }
    if (result.ready) {
      open->ahead.emplace(std::move(*running));
      result.ready->Wait();
    } else {
      running->Wait();
    }
    call.EndStage(&CallRecord::compute_seconds);

    v1::ForwardResponse response;
    v1::ForwardResponse::Result& reply = *response.mutable_result();
    FillReport(result, reply);
    for (const auto& [name, tensor] : open->request.inputs) {
      if (tensor.head) (*reply.mutable_heads())[name] = tensor.head->id;
    }
    delivery.Add(result.outputs, *reply.mutable_outputs(), false, "");
    if (const uint64_t transfer = delivery.Begin()) reply.set_transfer(transfer);
    if (open->step && begin.step() != 0 && !lease->steps.Insert(begin.step(), open)) {
      Refuse("step: got {}, want a number that is not in use", begin.step());
    }
    if (open->step) reply.set_step(begin.step() != 0 ? begin.step() : lease->steps.Add(open));
    try {
      ServerCall::Write(*stream, response);
      delivery.Finish(*stream);
      NoteForward(call, *open, result);
      WriteStages(*stream, call);
      call.CheckCancelled();  // Its release may have come before the step was here.
    } catch (...) {
      lease->steps.Take(reply.step());
      throw;
    }
  });
}

grpc::Status Service::Backward(Rpc* rpc,
                               ServerStream<v1::BackwardResponse, v1::BackwardRequest>* stream) {
  return Handle("Backward", *rpc, [&](ServerCall& call) {
    const auto begin = call.ReadBegin(*stream);
    const auto lease = leases_.Find(call.tenant, begin.lease());
    const auto require = [&](bool is_open) {
      if (!is_open)
        Fail(Code::kNotFound, "step: got {}, want one that is still open", begin.step());
    };
    // It stays on its shelf until it is admitted, so that a release cannot miss it.
    const std::shared_ptr<OpenStep> open = lease->steps.Find(begin.step());
    require(open != nullptr);
    call.record.loss = NameOf(open->request.loss);
    call.record.run = open->run;
    const wire::Announced announced = wire::AllOf(begin.upstream());
    std::pair<Charge, Charge> charges;
    std::optional<Summing> summing;
    try {
      const int64_t bytes = wire::DeclaredBytes(announced);
      // Small ones are free, so that a tenant at its limit can always finish its steps.
      charges = {admission_.Call(call.tenant),
                 bytes > wire::kLanesFromBytes ? admission_.Bytes(call.tenant, bytes) : nullptr};
      if (begin.has_accumulation())
        summing.emplace(begin.accumulation(), *open, *lease, admission_);
    } catch (const Error& error) {
      if (!error.overloaded()) lease->steps.Take(begin.step());
      throw;
    }
    require(lease->steps.Take(begin.step()) == open);
    Delivery delivery(call, *lease, begin.route());
    Reception reception(call, *lease, announced, begin.route());
    NameTransfer(*stream, reception);
    reception.Finish(*stream);
    call.EndStage(&CallRecord::receive_seconds);

    const std::string& hidden = open->loss->task().model.hidden;
    int64_t bytes = 0;
    std::map<std::string, int64_t> sizes;
    for (const auto& [name, dtype] : open->request.gradients) {
      sizes[name] = open->GradientBytes(name, dtype);
      if (!summing || name != begin.accumulation().input()) bytes += sizes[name];
    }
    // A sum changes the gradient after its milestones.
    const bool in_blocks =
        group_ == nullptr && delivery.ByLanes(bytes) && begin.accumulation().input() != hidden;
    EngineGradients gradients;
    const auto sum = [&](Backend& backend) {
      if (summing) summing->Apply(backend, gradients.tensors);
    };
    const bool entries = begin.accept_entries() && open->sampled && !summing;
    Awaited running =
        RunBackward(call, *open, reception.incoming().tensors(), in_blocks, gradients, sum,
                    summing || entries ? nullptr : delivery.InRegion(sizes), entries);
    // The client makes room for streamed gradients while they are being computed.
    const bool streamed = in_blocks || delivery.has_region();
    if (!streamed) running.Wait();

    v1::BackwardResponse response;
    v1::BackwardResponse::Result& reply = *response.mutable_result();
    *reply.mutable_report() = gradients.report;
    delivery.Add(gradients.tensors, *reply.mutable_gradients(), streamed, hidden);
    if (const uint64_t transfer = delivery.Begin()) reply.set_transfer(transfer);
    ServerCall::Write(*stream, response);
    for (const Milestone& milestone : gradients.milestones) {
      milestone.event->Wait();
      delivery.Release(milestone.input, milestone.bytes);
    }
    running.Wait();
    call.EndStage(&CallRecord::compute_seconds);
    delivery.Finish(*stream);
    NoteBackward(*open, gradients.report);
    WriteStages(*stream, call);
  });
}

}  // namespace lossd
