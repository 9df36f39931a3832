#include "client/cpp/remote_step.h"

#include <algorithm>

#include "client/cpp/courier.h"
#include "client/cpp/packing.h"
#include "client/cpp/uploads.h"
#include "engine/entries.h"
#include "engine/lookup.h"
#include "engine/losses/registry.h"
#include "engine/planner/execution.h"
#include "wire/heads.h"

namespace lossd {

// A request in the form in which it is sent.
struct RemoteStep::Prepared {
  Request request;                             // hidden states are packed, unread inputs left out
  std::map<std::string, std::string> weights;  // the id of each plain one, by input
  std::map<std::string, int> turns;            // of the hidden states, as the engine reads them
  int64_t output_bytes = 0;                    // of the differentiable outputs
  std::vector<int32_t> live;
  Warnings warnings;
  Model model;
};

// A step on the server, which is released unless its Backward has been answered.
class RemoteStep::Ticket {
 public:
  explicit Ticket(std::shared_ptr<Connection> on) : connection(std::move(on)) {}
  Ticket(const Ticket&) = delete;
  ~Ticket() {
    if (open) connection->ReleaseStep(step);
  }

  const std::shared_ptr<Connection> connection;
  const uint64_t step = connection->NewId();
  bool open = true;
};

RemoteStep::RemoteStep(std::shared_ptr<Session> session) : session_(std::move(session)) {}
RemoteStep::~RemoteStep() = default;

// Checks the request here, so that a mistake costs no transfer.
RemoteStep::Prepared RemoteStep::Prepare(const Request& request, Backend& backend) {
  const auto [loss, warnings, unread] = MakeLoss(request.loss, request.inputs, backend);
  const Task& task = loss->task();
  Prepared prepared{
      .request = request, .live = task.LivePositions(), .warnings = warnings, .model = task.model};
  TensorMap& inputs = prepared.request.inputs;
  for (const Model* model : task.models()) {
    OnBackend(inputs, model->hidden, backend);
    // A reference is scored before the policy, and a teacher beside the student.
    prepared.turns[model->hidden] =
        model == &task.model && task.kind == Task::Kind::kSoftmax ? 2 : 1;
    if (model->weight.empty() || inputs.at(model->weight).head) continue;
    prepared.weights[model->weight] = ContentId(backend, OnBackend(inputs, model->weight, backend));
  }
  for (const auto& [name, output] : task.outputs) {
    if (output.differentiable) prepared.output_bytes += 4 * Elements(output.shape);
  }
  for (const std::string& name : unread) inputs.erase(name);
  PackInputs(task, prepared.live, backend, inputs);
  return prepared;
}

// For a second Backward, or a server that has lost the step.
RemoteStep::Prepared RemoteStep::Repeat(const TensorMap& inputs, Backend& backend) const {
  Request request = request_;
  for (const std::string& name : needs_) request.inputs[name] = Needed(inputs, name);
  Prepared prepared = Prepare(request, backend);
  for (const auto& [name, id] : prepared.weights) {
    if (heads_.at(name) == id) continue;
    Fail(Code::kFailedPrecondition,
         "{}: has changed since Forward, and the server no longer holds that step", name);
  }
  return prepared;
}

Result RemoteStep::Send(const std::shared_ptr<Connection>& connection, const Prepared& prepared,
                        Backend& backend, const Patience& patience) {
  const Request& request = prepared.request;
  v1::ForwardRequest first;
  first.mutable_begin()->set_lease(connection->lease());
  v1::Call& call = *first.mutable_begin()->mutable_call();
  *call.mutable_loss() = request.loss;
  *call.mutable_execution() = request.execution;
  if (request.sampling) *call.mutable_sampling() = *request.sampling;
  call.set_run(session_->options().run);
  if (!needs_.empty()) call.set_repeat(true);
  for (const auto& [name, dtype] : request.gradients) {
    (*call.mutable_gradients())[name].set_dtype(static_cast<v1::DType>(dtype));
  }

  // If one weight evicts another, the retry believes none to be cached, and so pins them all.
  std::list<CacheUpload> uploads;
  for (const auto& [name, id] : prepared.weights) {
    (*call.mutable_inputs())[name].set_head(id);
    const Tensor& weight = request.inputs.at(name);
    // Trained weights only: temporary copies of frozen ones take turns at one address.
    std::string last = request.gradients.contains(name) ? session_->Exchange(weight.data, id) : "";
    for (const auto& other : prepared.weights) {
      if (other.second == last) last.clear();
    }
    if (!connection->Cached(id))
      uploads.emplace_back(*session_, *connection, weight, id, last, backend, patience);
  }

  Courier courier(*session_, *connection, backend, patience);
  for (const auto& [name, tensor] : request.inputs) {
    v1::Tensor& message = (*call.mutable_inputs())[name];
    if (tensor.head) {
      message.set_named_head(tensor.head->name);
      message.set_dtype(static_cast<v1::DType>(tensor.dtype));
      if (heads_.contains(name)) {
        message.set_head(heads_.at(name));
      } else if (const auto seen =
                     session_->replicas().SeenElsewhere(connection->address(), tensor.head->name)) {
        message.set_head(seen->id);
      }
    } else if (const auto turn = prepared.turns.find(name); turn != prepared.turns.end()) {
      courier.Add(name, tensor, message, courier.shares_memory(), turn->second);
    } else if (!prepared.weights.contains(name)) {
      courier.Add(name, tensor, message);
    }
  }
  *first.mutable_begin()->mutable_route() = courier.Route(prepared.output_bytes);
  courier.Stage();
  for (CacheUpload& upload : uploads) upload.Finish();

  // Made first, and so released after a failed stream has been cancelled.
  auto ticket = request.gradients.empty() ? nullptr : std::make_unique<Ticket>(connection);
  if (ticket) first.mutable_begin()->set_step(ticket->step);
  Stream<v1::ForwardRequest, v1::ForwardResponse> stream(connection->channel(),
                                                         &Stub::PrepareAsyncForward, patience);
  const v1::ForwardResponse::Result reply = courier.Exchange(stream, first);
  Result result{{}, reply.report(), prepared.warnings};
  result.outputs = courier.Receive(stream, reply.outputs(), reply.transfer(), result.report);
  for (const std::string& warning : reply.warnings()) {
    if (std::count(result.warnings.begin(), result.warnings.end(), warning) == 0) {
      result.warnings.push_back(warning);
    }
  }
  heads_ = prepared.weights;
  for (const auto& [name, id] : reply.heads()) heads_[name] = id;
  ticket_ = std::move(ticket);
  return result;
}

// The server does the same check, but cannot say where the client has come from.
void RemoteStep::RequireSameHeads(const Connection& connection, const Request& request,
                                  const Patience& patience) const {
  for (const auto& [input, tensor] : request.inputs) {
    if (!tensor.head) continue;
    const std::string& name = tensor.head->name;
    const auto seen = session_->replicas().SeenElsewhere(connection.address(), name);
    if (!seen) continue;
    const auto held = Ask<v1::ListHeadsResponse>(connection.channel(), &Stub::AsyncListHeads,
                                                 v1::ListHeadsRequest(), patience);
    const auto found = std::ranges::find(held.heads(), name, &v1::Head::name);
    if (found == held.heads().end() || found->id() == seen->id) continue;
    Fail(Code::kFailedPrecondition,
         "{}: the client has moved from {} to {}, whose head '{}' is not the one that it last "
         "used; put the head again, or connect anew to take this one",
         input, seen->address, connection.address(), name);
  }
}

Result RemoteStep::Forward(const Request& request, const Context& context) {
  RefuseIfForked();
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  const Patience patience = session_->PatienceFor(context);
  Prepared prepared = Prepare(request, *backend);
  Result result;
  session_->Retrying(patience, [&](const auto& connection) {
    RequireSameHeads(*connection, prepared.request, patience);
    result = Send(connection, prepared, *backend, patience);
    for (const auto& [name, tensor] : prepared.request.inputs) {
      if (!tensor.head) continue;
      session_->replicas().NoteHead(connection->address(), tensor.head->name, HeadOf(name));
    }
  });

  request_ = {request.loss, {}, request.gradients, request.execution, request.sampling};
  if (KeptEntries(result.report)) sampled_ = std::move(prepared.model);
  live_ = std::move(prepared.live);
  for (const auto& [name, tensor] : request.inputs) {
    const auto sent = prepared.request.inputs.find(name);
    if (sent == prepared.request.inputs.end()) continue;
    if (tensor.head) {
      request_.inputs[name] = tensor;
    } else {
      needs_.push_back(name);
    }
    layouts_[name] = {
        .dtype = tensor.dtype, .shape = tensor.shape, .packed_rows = tensor.packed_rows};
    gradient_sizes_[name] = sent->second.rows() * sent->second.cols();
  }
  return result;
}

Gradients RemoteStep::Fetch(const TensorMap& upstream,
                            const std::optional<v1::Accumulation>& accumulation,
                            bool accept_entries, Backend& backend, const Patience& patience) {
  std::unique_ptr<Ticket> ticket = std::move(ticket_);
  Connection& connection = *ticket->connection;
  v1::BackwardRequest first;
  v1::BackwardRequest::Begin& begin = *first.mutable_begin();
  begin.set_lease(connection.lease());
  begin.set_step(ticket->step);
  if (accumulation) *begin.mutable_accumulation() = *accumulation;
  if (accept_entries) begin.set_accept_entries(true);
  int64_t bytes = 0;
  for (auto [name, dtype] : request_.gradients) {
    if (accumulation && accumulation->input() == name) {
      if (!accumulation->has_collect()) continue;
      dtype = static_cast<DType>(accumulation->collect());
    }
    bytes += wire::Outgoing::RoomFor(gradient_sizes_.at(name) * SizeOf(dtype));
  }

  try {
    Courier courier(*session_, connection, backend, patience);
    for (const auto& [name, tensor] : upstream) {
      courier.Add(name, tensor, (*begin.mutable_upstream())[name]);
    }
    *begin.mutable_route() = courier.Route(bytes);
    Stream<v1::BackwardRequest, v1::BackwardResponse> stream(connection.channel(),
                                                             &Stub::PrepareAsyncBackward, patience);
    const v1::BackwardResponse::Result reply = courier.Exchange(stream, first);
    ticket->open = false;
    Gradients gradients{{}, reply.report()};
    gradients.tensors =
        courier.Receive(stream, reply.gradients(), reply.transfer(), gradients.report);
    return gradients;
  } catch (const Error& error) {
    if (error.overloaded()) ticket_ = std::move(ticket);
    throw;
  }
}

Gradients RemoteStep::Backward(const TensorMap& inputs, const TensorMap& upstream,
                               const Context& context, const Order& order) {
  RefuseIfForked();
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  const Patience patience = session_->PatienceFor(context);
  const Tensor* hidden = order ? nullptr : HiddenForEntries(inputs, *backend);
  Gradients gradients;
  session_->Retrying(patience, [&](const auto& connection) {
    const auto accumulation = order ? std::optional(order(connection)) : std::nullopt;
    if (!ticket_ || ticket_->connection != connection) {
      ticket_ = nullptr;
      Send(connection, Repeat(inputs, *backend), *backend, patience);
    }
    gradients = Fetch(upstream, accumulation, hidden != nullptr, *backend, patience);
  });
  if (hidden != nullptr) FormWeightGradient(*hidden, *backend, gradients.tensors);
  for (auto& [name, tensor] : gradients.tensors) {
    if (tensor.packed_rows && !layouts_.at(name).packed_rows)
      tensor = Unpacked(tensor, live_, *backend);
  }
  return gradients;
}

const Tensor* RemoteStep::HiddenForEntries(const TensorMap& inputs, const Backend& backend) const {
  if (!sampled_ || !request_.gradients.contains(sampled_->weight)) return nullptr;
  const auto found = inputs.find(sampled_->hidden);
  if (found == inputs.end()) return nullptr;
  const Tensor& now = found->second;
  const Tensor& then = layouts_.at(sampled_->hidden);
  const bool same =
      now.dtype == then.dtype && now.shape == then.shape && now.packed_rows == then.packed_rows;
  return same && now.device == backend.device() ? &now : nullptr;
}

void RemoteStep::FormWeightGradient(const Tensor& hidden, Backend& backend,
                                    TensorMap& gradients) const {
  const std::string& weight = sampled_->weight;
  if (gradients.contains(weight)) return;
  const EntryNames names(weight);
  const auto take = [&](const std::string& name) {
    const auto node = gradients.extract(name);
    if (!node) Fail(Code::kInternal, "the server sent neither {} nor {}", weight, name);
    return OnDevice(backend, node.mapped());
  };
  const Tensor rows = take(names.rows);
  const Tensor tokens = take(names.tokens);
  const Tensor values = take(names.values);
  const Tensor& gradient = gradients[weight] =
      Allocated(backend, {request_.gradients.at(weight), layouts_.at(weight).shape});
  const Columns columns(backend,
                        {Elements(values.shape), static_cast<int32_t*>(rows.data),
                         static_cast<int32_t*>(tokens.data), static_cast<float*>(values.data)},
                        gradient.rows());
  const Tensor sent = Packed(hidden, live_, backend);
  backend.Run(SparseProduct{columns, MatrixOf(sent), MatrixOf(gradient)});
}

std::string RemoteStep::HeadOf(const std::string& input) const {
  return heads_.contains(input) ? heads_.at(input) : "";
}

}  // namespace lossd
