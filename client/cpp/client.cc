#include "client/cpp/client.h"

#include <algorithm>

#include "client/cpp/connection.h"
#include "client/cpp/packing.h"
#include "server/engine/bound_model.h"
#include "server/engine/heads.h"
#include "server/losses/registry.h"
#include "server/rpc/wire.h"

namespace lossd {
namespace {

using Stub = v1::Lossd::Stub;
using HeadIds = std::map<std::string, std::string>;  // by input name

// A request in the form in which it is sent.
struct Prepared {
  Request request;  // hidden states are packed, and unread inputs left out
  HeadIds heads;
  std::vector<int32_t> live;
  Warnings warnings;
};

// Checks the request here, so that a mistake costs no transfer.
Prepared Prepare(const Request& request, Backend& backend) {
  const auto [loss, warnings, unread] = MakeLoss(request.loss, request.inputs, backend);
  Prepared prepared{request, {}, loss->task().LivePositions(), warnings};
  TensorMap& inputs = prepared.request.inputs;
  for (const Model* model : loss->task().models()) {
    OnBackend(inputs, model->hidden, backend);
    if (model->weight.empty()) continue;
    prepared.heads[model->weight] = ContentId(backend, OnBackend(inputs, model->weight, backend));
  }
  for (const std::string& name : unread) inputs.erase(name);
  PackInputs(loss->task(), prepared.live, backend, inputs);
  return prepared;
}

// Sends `first` and the sender's chunks, and returns the reply's first message.
template <class Request, class Response>
Response Exchange(Stream<Request, Response>& stream, const Request& first, wire::Sender& sender) {
  const auto write = [&](const Request& message) { return stream.Write(message); };
  Response response;
  if (!write(first) || !sender.SendChunks<Request>(write) || !stream.Close() ||
      !stream.Read(response)) {
    stream.Broken();
  }
  return response;
}

template <class Request, class Response>
TensorMap Receive(Stream<Request, Response>& stream, const wire::Tensors& announced,
                  Backend& backend) {
  wire::Receiver receiver(backend);
  for (const auto& [name, tensor] : announced) receiver.Add(name, tensor);
  receiver.ReceiveChunks<Response>([&](Response& message) { return stream.Read(message); });
  stream.Finish();
  return receiver.Finish();
}

// The server keeps the head for at least as long as this stream lives.
using Pin = Stream<v1::PutHeadRequest, v1::PutHeadResponse>;

std::unique_ptr<Pin> PutHead(Connection& connection, const Tensor& weight, const std::string& id,
                             const std::string& replaces, Backend& backend,
                             const Patience& patience) {
  std::unique_ptr<Pin> pin = connection.Call<v1::PutHeadRequest, v1::PutHeadResponse>(
      &Stub::PrepareAsyncPutHead, patience);
  Pin& stream = *pin;
  v1::PutHeadRequest first;
  first.mutable_begin()->set_lease(connection.lease());
  first.mutable_begin()->set_id(id);
  first.mutable_begin()->set_replaces(replaces);
  wire::Sender sender(backend, wire::Sender::Form::kStreamed);
  sender.Add("weight", weight, *first.mutable_begin()->mutable_weight());
  v1::PutHeadResponse response;
  if (!stream.Write(first) || !stream.Read(response)) stream.Broken();
  const auto write = [&](const v1::PutHeadRequest& message) { return stream.Write(message); };
  if (!response.has_head() &&
      !(sender.SendChunks<v1::PutHeadRequest>(write) && stream.Read(response))) {
    stream.Broken();
  }
  return pin;
}

// A step on the server, which is released unless its Backward has been answered.
class Ticket {
 public:
  Ticket(std::shared_ptr<Connection> connection, uint64_t step)
      : connection_(std::move(connection)), step_(step) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() {
    if (step_ != 0) connection_->Release(step_);
  }

  const std::shared_ptr<Connection>& connection() const { return connection_; }

  Gradients Backward(const TensorMap& upstream, Backend& backend, const Patience& patience) {
    auto stream = connection_->Call<v1::BackwardRequest, v1::BackwardResponse>(
        &Stub::PrepareAsyncBackward, patience);
    v1::BackwardRequest first;
    first.mutable_begin()->set_lease(connection_->lease());
    first.mutable_begin()->set_step(step_);
    wire::Sender sender(backend);
    sender.Add(upstream, *first.mutable_begin()->mutable_upstream());
    const v1::BackwardResponse reply = Exchange(*stream, first, sender);
    step_ = 0;
    return {Receive(*stream, reply.result().gradients(), backend), reply.result().report()};
  }

 private:
  std::shared_ptr<Connection> connection_;
  uint64_t step_;
};

}  // namespace

// What a client and its steps share.
class Client::Session {
 public:
  Session(std::string address, const ClientOptions& options, const Context& context)
      : address_(std::move(address)), options_(options) {
    Connected(context);
  }

  Patience PatienceFor(const Context& context) const {
    return {Seconds(options_.call_seconds), context};
  }

  // Runs `attempt` again if the server went away or lost something that the client can resend.
  template <class Attempt>
  auto Retrying(const Context& context, Attempt attempt) {
    constexpr int kAttempts = 3;
    for (int tries = 1;; ++tries) {
      const std::shared_ptr<Connection> connection = Connected(context);
      try {
        return attempt(connection);
      } catch (const Error& error) {
        if (error.code() != Code::kUnavailable && error.code() != Code::kNotFound) throw;
        const std::lock_guard lock(mutex_);
        if (connection_ == connection) connection_.reset();
        if (tries == kAttempts) throw;
      }
    }
  }

  std::pair<Result, std::unique_ptr<Ticket>> Forward(const std::shared_ptr<Connection>& connection,
                                                     const Prepared& prepared, Backend& backend,
                                                     const Patience& patience) {
    const Request& request = prepared.request;
    v1::ForwardRequest first;
    first.mutable_begin()->set_lease(connection->lease());
    v1::Call& call = *first.mutable_begin()->mutable_call();
    *call.mutable_loss() = request.loss;
    *call.mutable_execution() = request.execution;
    for (const auto& [name, dtype] : request.gradients) {
      (*call.mutable_gradients())[name].set_dtype(static_cast<v1::DType>(dtype));
    }
    wire::Sender sender(backend);
    std::vector<std::unique_ptr<Pin>> pins;
    for (const auto& [name, tensor] : request.inputs) {
      v1::Tensor& message = (*call.mutable_inputs())[name];
      if (const auto head = prepared.heads.find(name); head != prepared.heads.end()) {
        const bool trained = request.gradients.contains(name);
        pins.push_back(PutHead(*connection, tensor, head->second,
                               trained ? Superseded(tensor, head->second, prepared.heads) : "",
                               backend, patience));
        message.set_head(head->second);
      } else {
        sender.Add(name, tensor, message);
      }
    }
    auto stream = connection->Call<v1::ForwardRequest, v1::ForwardResponse>(
        &Stub::PrepareAsyncForward, patience);
    const v1::ForwardResponse response = Exchange(*stream, first, sender);
    const auto& reply = response.result();
    auto ticket = std::make_unique<Ticket>(connection, reply.step());
    return {Result{Receive(*stream, reply.outputs(), backend), reply.report(), prepared.warnings},
            std::move(ticket)};
  }

 private:
  std::shared_ptr<Connection> Connected(const Context& context) {
    RefuseIfForked();
    std::unique_lock lock(mutex_);
    if (connection_) return connection_;
    lock.unlock();
    auto opened = Connection::Open(address_, {Seconds(options_.connect_seconds), context});
    lock.lock();
    if (!connection_) connection_ = std::move(opened);
    return connection_;
  }

  // The id that this memory had last time, unless the call still uses that content elsewhere.
  // For trained weights only: temporary copies of frozen ones take turns at one address.
  std::string Superseded(const Tensor& weight, const std::string& id, const HeadIds& in_use) {
    const std::lock_guard lock(mutex_);
    if (last_ids_.size() > 64) last_ids_.clear();
    const std::string last = std::exchange(last_ids_[weight.data], id);
    const auto is_last = [&](const auto& head) { return head.second == last; };
    return std::any_of(in_use.begin(), in_use.end(), is_last) ? "" : last;
  }

  const std::string address_;
  const ClientOptions options_;
  std::mutex mutex_;
  std::shared_ptr<Connection> connection_;       // guarded by mutex_
  std::map<const void*, std::string> last_ids_;  // guarded by mutex_
};

class Client::RemoteStep : public Step {
 public:
  RemoteStep(std::shared_ptr<Session> session, const Request& request, Prepared prepared,
             std::unique_ptr<Ticket> ticket)
      : session_(std::move(session)),
        request_{request.loss, {}, request.gradients, request.execution},
        heads_(std::move(prepared.heads)),
        live_(std::move(prepared.live)),
        ticket_(std::move(ticket)) {
    for (const auto& [name, tensor] : request.inputs) {
      if (prepared.request.inputs.contains(name)) needs_.push_back(name);
      if (tensor.packed_rows) came_packed_.insert(name);
    }
  }

  std::vector<std::string> Needs() const override { return needs_; }

  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                     const Context& context) override {
    RefuseIfForked();
    const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
    const Patience patience = session_->PatienceFor(context);
    Gradients gradients = session_->Retrying(context, [&](const auto& connection) {
      std::unique_ptr<Ticket> ticket = std::move(ticket_);
      if (!ticket || ticket->connection() != connection) {
        ticket = session_->Forward(connection, Repeat(inputs, *backend), *backend, patience).second;
      }
      return ticket->Backward(upstream, *backend, patience);
    });
    for (auto& [name, tensor] : gradients.tensors) {
      if (tensor.packed_rows && !came_packed_.contains(name)) {
        tensor = Unpacked(tensor, live_, *backend);
      }
    }
    return gradients;
  }

 private:
  // For a second Backward, or a server that has lost the step.
  Prepared Repeat(const TensorMap& inputs, Backend& backend) const {
    Request request = request_;
    for (const std::string& name : needs_) request.inputs[name] = Needed(inputs, name);
    Prepared prepared = Prepare(request, backend);
    for (const auto& [name, id] : heads_) {
      if (prepared.heads.at(name) == id) continue;
      Fail(Code::kFailedPrecondition,
           "{}: has changed since Forward, and the server no longer holds that step", name);
    }
    return prepared;
  }

  std::shared_ptr<Session> session_;
  Request request_;  // without inputs
  std::vector<std::string> needs_;
  std::set<std::string> came_packed_;
  HeadIds heads_;
  std::vector<int32_t> live_;
  std::unique_ptr<Ticket> ticket_;
};

Client::Client(const std::string& address, const ClientOptions& options, const Context& context)
    : session_(std::make_shared<Session>(address, options, context)) {}

Result Client::Forward(const Request& request, const Context& context) {
  RefuseIfForked();
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  const Patience patience = session_->PatienceFor(context);
  Prepared prepared = Prepare(request, *backend);
  auto [result, ticket] = session_->Retrying(context, [&](const auto& connection) {
    return session_->Forward(connection, prepared, *backend, patience);
  });
  if (!request.gradients.empty()) {
    result.step =
        std::make_shared<RemoteStep>(session_, request, std::move(prepared), std::move(ticket));
  }
  return std::move(result);
}

v1::StatusResponse Client::StatusOf(const std::string& address) {
  const auto stub = NewStub(address);
  grpc::ClientContext rpc;
  rpc.set_deadline(Patience(Seconds(ClientOptions().connect_seconds), {}).deadline);
  v1::StatusResponse response;
  const grpc::Status status = stub->GetStatus(&rpc, {}, &response);
  if (!status.ok()) Throw(status, address);
  return response;
}

}  // namespace lossd
