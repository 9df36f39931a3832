#include "server/rpc/service.h"

#include <spdlog/spdlog.h>

#include "kernels/fail.h"
#include "server/losses/options.h"

namespace lossd {
namespace {

// gRPC replaces the status of a reply whose metadata passes 8 KiB, and escaping can triple it.
constexpr size_t kLongestError = 1024;

// Errors quote clients' text, which must not reach a terminal as anything but text.
std::string Printable(std::string text) {
  if (text.size() > kLongestError) text = text.substr(0, kLongestError) + "...";
  std::replace_if(
      text.begin(), text.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

template <class Response, class Request>
typename Request::Begin ReadBegin(Service::Stream<Response, Request>& stream) {
  Request first;
  if (!stream.Read(&first) || !first.has_begin()) Refuse("part: got no `begin`, want it first");
  RefuseMalformed(first);
  return std::move(*first.mutable_begin());
}

template <class Response, class Request>
TensorMap ReadRest(Service::Stream<Response, Request>& stream, wire::Receiver& receiver) {
  receiver.ReceiveChunks<Request>([&](Request& message) { return stream.Read(&message); });
  return receiver.Finish();
}

template <class Response, class Request>
void Reply(Service::Stream<Response, Request>& stream, const Response& first,
           wire::Sender& sender) {
  const auto write = [&](const Response& message) { return stream.Write(message); };
  if (!write(first) || !sender.SendChunks<Response>(write)) {
    Fail(Code::kCancelled, "the client left before the reply was sent");
  }
}

void Fill(const Head& head, v1::Head& message) {
  message.set_id(head.id);
  message.set_version(head.version);
  message.set_dtype(static_cast<v1::DType>(head.weight.dtype));
  message.mutable_shape()->Assign(head.weight.shape.begin(), head.weight.shape.end());
}

template <class Message>
void Fill(const Result& result, wire::Sender& sender, Message& message) {
  sender.Add(result.outputs, *message.mutable_outputs());
  *message.mutable_report() = result.report;
  message.mutable_warnings()->Assign(result.warnings.begin(), result.warnings.end());
}

TensorMap OnesForLoss(const TensorMap& outputs) {
  const auto loss = outputs.find("loss");
  if (loss == outputs.end()) Refuse("upstream: got nothing, want a gradient for an output");
  const std::vector<double> ones(Elements(loss->second.shape), 1);
  return {{"loss", HostTensor(DType::kF32, loss->second.shape, ones)}};
}

void RequireInline(const wire::Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.streamed()) Refuse("{}.streamed: got true, want inline data in Compute", name);
  }
}

}  // namespace

Service::Service(Device device, int64_t workspace_bytes, std::function<void()> on_fatal)
    : transfers_{device, CreateStream(device)},
      request_limit_(OpenBackend(transfers_)->info().memory_bytes / 2),
      on_fatal_(std::move(on_fatal)),
      engine_(workspace_bytes),
      worker_(device) {}

grpc::Status Service::Handle(const char* method, grpc::ServerContext& rpc,
                             const std::function<void(Backend&)>& body) {
  const auto start = std::chrono::steady_clock::now();
  std::optional<Error> failure;
  ++in_flight_;
  try {
    body(*OpenBackend(transfers_));
  } catch (const Error& error) {
    failure = error;
  } catch (const std::bad_alloc&) {
    failure = OutOfMemory("out of host memory");
  } catch (const std::exception& error) {
    failure = Error(Code::kInternal, error.what());
  }
  --in_flight_;
  worker_.NoteFreed();
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  if (!failure) {
    spdlog::debug("{} from {} took {:.1f} ms", method, rpc.peer(), took.count());
    return grpc::Status::OK;
  }
  const std::string message = Printable(failure->what());
  spdlog::warn("{} from {} failed: {}", method, rpc.peer(), message);
  if (failure->code() == Code::kDataLoss) on_fatal_();
  return {static_cast<grpc::StatusCode>(failure->code()), message};
}

void Service::OnWorker(grpc::ServerContext& rpc, const std::function<void(const Context&)>& job) {
  worker_.Run([&](const Placement& placement) {
    const Context context{placement, [&] { return rpc.IsCancelled(); }};
    context.CheckInterrupt();
    job(context);
  });
}

Request Service::Begin(const v1::Call& call, wire::Receiver& receiver, OpenStep& step) const {
  Request request{.loss = call.loss(), .inputs = {}, .execution = call.execution()};
  for (const auto& [name, tensor] : call.inputs()) {
    if (!tensor.has_head() || tensor.has_data() || tensor.values_size() > 0 || tensor.streamed()) {
      receiver.Add(name, tensor);
      continue;
    }
    std::shared_ptr<const Head> head = heads_.Find(tensor.head());
    if (!head) Fail(Code::kNotFound, "{}.head: got '{}', want a stored head", name, tensor.head());
    request.inputs[name] = head->weight;
    step.heads.push_back(std::move(head));
  }
  for (const auto& [name, gradient] : call.gradients()) {
    auto dtype = static_cast<DType>(gradient.dtype());
    if (!gradient.has_dtype() && call.inputs().contains(name)) {
      dtype = request.inputs.contains(name) ? request.inputs.at(name).dtype
                                            : static_cast<DType>(call.inputs().at(name).dtype());
    }
    request.gradients[name] = dtype;
  }
  return request;
}

grpc::Status Service::Compute(grpc::ServerContext* rpc, const v1::ComputeRequest* request,
                              v1::ComputeResponse* response) {
  return Handle("Compute", *rpc, [&](Backend& backend) {
    RefuseMalformed(*request);
    RequireInline(request->call().inputs());
    RequireInline(request->upstream());
    OpenStep pinned;
    wire::Receiver inputs(backend, request_limit_);
    Request call = Begin(request->call(), inputs, pinned);
    call.inputs.merge(inputs.Finish());
    wire::Receiver given(backend, request_limit_);
    for (const auto& [name, tensor] : request->upstream()) given.Add(name, tensor);
    const TensorMap upstream = given.Finish();

    Result result;
    Gradients gradients;
    OnWorker(*rpc, [&](const Context& context) {
      result = engine_.Forward(call, context);
      if (!result.step) return;
      gradients = result.step->Backward(
          call.inputs, upstream.empty() ? OnesForLoss(result.outputs) : upstream, context);
    });
    using Form = wire::Sender::Form;
    wire::Sender sender(backend, request->as_values() ? Form::kValues : Form::kBytes);
    int64_t bytes = 0;
    for (const TensorMap* tensors : {&result.outputs, &gradients.tensors}) {
      for (const auto& [name, tensor] : *tensors) {
        bytes += request->as_values() ? 8 * Elements(tensor.shape) : tensor.bytes();
      }
    }
    if (bytes > wire::kMaxMessageBytes) {
      Fail(Code::kResourceExhausted,
           "the reply would have {} bytes, above Compute's limit of {}; use Forward and Backward",
           bytes, wire::kMaxMessageBytes);
    }
    Fill(result, sender, *response);
    sender.Add(gradients.tensors, *response->mutable_gradients());
    ++forwards_;
  });
}

grpc::Status Service::Lease(grpc::ServerContext* rpc,
                            Stream<v1::LeaseResponse, v1::LeaseRequest>* stream) {
  v1::LeaseResponse response;
  response.set_lease(leases_.Open());
  spdlog::info("{} connected", rpc->peer());
  stream->Write(response);
  for (v1::LeaseRequest request; stream->Read(&request);) {
    leases_.Find(response.lease())->Take(request.release_step());
    worker_.NoteFreed();
  }
  leases_.Close(response.lease());
  worker_.NoteFreed();
  spdlog::info("{} left", rpc->peer());
  return grpc::Status::OK;
}

grpc::Status Service::PutHead(grpc::ServerContext* rpc,
                              Stream<v1::PutHeadResponse, v1::PutHeadRequest>* stream) {
  return Handle("PutHead", *rpc, [&](Backend& backend) {
    const auto begin = ReadBegin(*stream);
    const auto lease = leases_.Find(begin.lease());
    std::shared_ptr<const Head> head = heads_.Find(begin.id());
    // First, so that the new version can have the old one's memory.
    lease->LetGo(begin.replaces());
    v1::PutHeadResponse response;
    if (!head) {
      const Tensor layout = wire::LayoutOf("weight", begin.weight());
      if (layout.shape.size() != 2 || !IsCompute(layout.dtype) || layout.packed_rows) {
        Refuse("weight: got {} {}, want a whole [V, H] matrix of float32, float16 or bfloat16",
               NameOf(layout.dtype), lossd::Describe(layout.shape));
      }
      wire::Receiver receiver(backend, request_limit_);
      receiver.Add("weight", begin.weight());
      stream->Write(response);
      receiver.ReceiveChunks<v1::PutHeadRequest>([&](v1::PutHeadRequest& message) {
        return !receiver.complete() && stream->Read(&message);
      });
      Tensor weight = receiver.Finish().at("weight");
      const std::string id = ContentId(backend, weight);
      if (begin.has_id() && begin.id() != id) {
        Refuse("weight: got bytes with id {}, want {}; did it change while it was being sent?", id,
               begin.id());
      }
      head = heads_.Add(id, std::move(weight));
    }
    Fill(*head, *response.mutable_head());
    lease->Hold(head);
    stream->Write(response);
    // Pins the head until the client ends the stream.
    if (v1::PutHeadRequest extra; stream->Read(&extra)) {
      Refuse("part: got a message after the weight was complete, want none");
    }
  });
}

grpc::Status Service::Forward(grpc::ServerContext* rpc,
                              Stream<v1::ForwardResponse, v1::ForwardRequest>* stream) {
  return Handle("Forward", *rpc, [&](Backend& backend) {
    const auto begin = ReadBegin(*stream);
    const auto lease = leases_.Find(begin.lease());
    OpenStep open;
    wire::Receiver receiver(backend, request_limit_);
    Request request = Begin(begin.call(), receiver, open);
    for (const auto& head : open.heads) lease->Hold(head);
    request.inputs.merge(ReadRest(*stream, receiver));

    Result result;
    OnWorker(*rpc, [&](const Context& context) { result = engine_.Forward(request, context); });
    v1::ForwardResponse response;
    wire::Sender sender(backend);
    Fill(result, sender, *response.mutable_result());
    if (result.step) {
      open.step = std::move(result.step);
      open.inputs = std::move(request.inputs);
      response.mutable_result()->set_step(lease->Add(std::move(open)));
    }
    try {
      Reply(*stream, response, sender);
    } catch (...) {
      lease->Take(response.result().step());
      throw;
    }
    ++forwards_;
  });
}

grpc::Status Service::Backward(grpc::ServerContext* rpc,
                               Stream<v1::BackwardResponse, v1::BackwardRequest>* stream) {
  return Handle("Backward", *rpc, [&](Backend& backend) {
    const auto begin = ReadBegin(*stream);
    std::optional<OpenStep> open = leases_.Find(begin.lease())->Take(begin.step());
    if (!open) Fail(Code::kNotFound, "step: got {}, want one that is still open", begin.step());
    wire::Receiver receiver(backend, request_limit_);
    for (const auto& [name, tensor] : begin.upstream()) receiver.Add(name, tensor);
    const TensorMap upstream = ReadRest(*stream, receiver);

    Gradients gradients;
    OnWorker(*rpc, [&](const Context& context) {
      gradients = open->step->Backward(open->inputs, upstream, context);
    });
    open.reset();
    v1::BackwardResponse response;
    wire::Sender sender(backend);
    sender.Add(gradients.tensors, *response.mutable_result()->mutable_gradients());
    *response.mutable_result()->mutable_report() = gradients.report;
    Reply(*stream, response, sender);
  });
}

grpc::Status Service::GetStatus(grpc::ServerContext* rpc, const v1::StatusRequest* /*request*/,
                                v1::StatusResponse* response) {
  return Handle("GetStatus", *rpc, [&](Backend& /*backend*/) { *response = Describe(); });
}

v1::StatusResponse Service::Describe() {
  const std::unique_ptr<Backend> backend = OpenBackend(transfers_);
  v1::StatusResponse status;
  status.set_version(LOSSD_VERSION);
  status.set_device(backend->device().name());
  status.set_device_model(backend->info().model);
  if (backend->fused() != nullptr) status.add_kernels(backend->fused()->name());
  status.add_kernels(backend->name());
  status.set_workspace_bytes(engine_.workspace_bytes());
  status.set_kept_bytes(engine_.kept_bytes());
  const auto leases = leases_.List();
  status.set_leases(std::ssize(leases));
  for (const auto& lease : leases) status.set_steps(status.steps() + lease->steps());
  for (const auto& head : heads_.List()) Fill(*head, *status.add_heads());
  status.set_forwards(forwards_);
  status.set_uptime_seconds(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count());
  return status;
}

void Service::Drain(std::chrono::system_clock::time_point deadline) const {
  while (in_flight_ > 0 && std::chrono::system_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace lossd
