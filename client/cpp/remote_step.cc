#include "client/cpp/remote_step.h"

#include <algorithm>

#include "client/cpp/packing.h"
#include "client/cpp/tensor_transport.h"
#include "client/cpp/uploads.h"
#include "engine/entries.h"
#include "engine/lookup.h"
#include "engine/losses/registry.h"
#include "engine/losses/scores_only.h"
#include "engine/planner/execution.h"
#include "wire/heads.h"

namespace lossd {
namespace {

bool IsPinned(const Tensor& tensor) { return tensor.head && !tensor.head->id.empty(); }

// Throws the server's refusal of a pinned head in the caller's terms. The server cannot tell a
// pinned handle from a step that is being repeated.
void ExplainPinned(const Error& error, const Request& request) {
  if (error.code() != Code::kFailedPrecondition) return;
  for (const auto& [input, tensor] : request.inputs) {
    if (!IsPinned(tensor) || !error.about(input)) continue;
    Fail(error.code(),
         "{}: head '{}' has been replaced, and the version that this handle is pinned to is gone; "
         "put that version again, or get a new handle",
         input, tensor.head->name);
  }
}

}  // namespace

// A request in the form in which it is sent.
struct RemoteStep::Prepared {
  Request request;                             // hidden states are packed, unread inputs left out
  std::map<std::string, std::string> weights;  // the id of each plain one, by input
  std::map<std::string, int> send_order;       // of the hidden states: as the engine reads them
  int64_t output_bytes = 0;                    // of the differentiable outputs
  std::vector<int32_t> live;
  Warnings warnings;
  Model model;
};

// A handle to the server's copy of the step. Destroying it releases that, unless a Backward has
// already ended it.
class RemoteStep::ServerStep {
 public:
  explicit ServerStep(std::shared_ptr<Connection> on) : connection(std::move(on)) {}
  ServerStep(const ServerStep&) = delete;
  ~ServerStep() {
    if (open) connection->lease().ReleaseStep(step);
  }

  const std::shared_ptr<Connection> connection;
  const uint64_t step = connection->NewId();
  bool open = true;
};

RemoteStep::RemoteStep(std::shared_ptr<Session> session) : session_(std::move(session)) {}
RemoteStep::~RemoteStep() = default;

// Checks the request here, so that a mistake costs no transfer.
RemoteStep::Prepared RemoteStep::Prepare(const Request& request, Backend& backend) {
  auto [loss, warnings, unread] = MakeLoss(request.loss, request.inputs, backend);
  if (request.scores_only) loss = ScoresOnly(*loss);
  const Task& task = loss->task();
  Prepared prepared{
      .request = request, .live = task.LivePositions(), .warnings = warnings, .model = task.model};
  TensorMap& inputs = prepared.request.inputs;
  for (const Model* model : task.models()) {
    OnBackend(inputs, model->hidden, backend);
    // A reference is scored before the policy, and a teacher beside the student.
    prepared.send_order[model->hidden] =
        model == &task.model && task.kind == Task::Kind::kSoftmax ? 2 : 1;
    if (model->weight.empty() || inputs.at(model->weight).head) continue;
    OnBackend(inputs, model->weight, backend);
    Tensor& weight = inputs.at(model->weight);
    const DType compute = inputs.at(model->hidden).dtype;
    if (weight.dtype != compute) weight = SumOf(backend, weight, nullptr, compute);
    prepared.weights[model->weight] = ContentId(backend, weight);
  }
  for (const auto& [name, output] : task.outputs) {
    if (output.differentiable) prepared.output_bytes += 4 * Elements(output.shape);
  }
  for (const std::string& name : unread) inputs.erase(name);
  PackInputs(task, prepared.live, backend, inputs);
  return prepared;
}

// The request for running Forward again: for a second Backward, or if the server has lost the step.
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
                        Backend& backend, const Deadline& deadline) {
  const Request& request = prepared.request;
  v1::ForwardRequest first;
  first.mutable_begin()->set_lease(connection->lease().id());
  v1::Call& call = *first.mutable_begin()->mutable_call();
  *call.mutable_loss() = request.loss;
  *call.mutable_execution() = request.execution;
  if (request.sampling) *call.mutable_sampling() = *request.sampling;
  if (request.fp8) *call.mutable_fp8() = *request.fp8;
  if (request.scores_only) call.set_scores_only(true);
  call.set_run(session_->options().run);
  call.set_rank(session_->replicas().rank());
  if (!needs_.empty() || !session_->options().training_metrics) call.set_repeat(true);
  for (const auto& [name, dtype] : request.gradients) {
    (*call.mutable_gradients())[name].set_dtype(static_cast<v1::DType>(dtype));
  }

  // An upload may evict another of this call's weights, which gives NOT_FOUND. The retry then
  // assumes that none is cached, so it opens an upload for each, and an open upload pins its
  // weight.
  std::list<CacheUpload> uploads;
  for (const auto& [name, id] : prepared.weights) {
    (*call.mutable_inputs())[name].set_head(id);
    const Tensor& weight = request.inputs.at(name);
    // The id that this memory had before is the version to replace. That holds for trained weights
    // only: temporary copies of different frozen ones reuse each other's addresses.
    std::string last =
        request.gradients.contains(name) ? session_->ExchangeWeightId(weight.data, id) : "";
    for (const auto& other : prepared.weights) {
      if (other.second == last) last.clear();
    }
    if (!connection->Cached(id))
      uploads.emplace_back(*session_, *connection, weight, id, last, backend, deadline);
  }

  TensorTransport transport(*session_, *connection, backend, deadline);
  for (const auto& [name, tensor] : request.inputs) {
    v1::Tensor& message = (*call.mutable_inputs())[name];
    if (tensor.head) {
      message.set_named_head(tensor.head->name);
      message.set_dtype(static_cast<v1::DType>(tensor.dtype));
      if (heads_.contains(name)) {
        message.set_head(heads_.at(name));
      } else if (IsPinned(tensor)) {
        message.set_head(tensor.head->id);
      } else if (const auto seen =
                     session_->replicas().SeenElsewhere(connection->address(), tensor.head->name)) {
        message.set_head(seen->id);
      }
    } else if (const auto order = prepared.send_order.find(name);
               order != prepared.send_order.end()) {
      transport.Add(name, tensor, message, transport.shares_memory(), order->second);
    } else if (!prepared.weights.contains(name)) {
      transport.Add(name, tensor, message);
    }
  }
  *first.mutable_begin()->mutable_route() = transport.Route(prepared.output_bytes);
  transport.Stage();
  for (CacheUpload& upload : uploads) upload.Finish();

  // Declared before the stream, so that after a failure the call is cancelled before the release.
  auto server_step = request.gradients.empty() ? nullptr : std::make_unique<ServerStep>(connection);
  if (server_step) first.mutable_begin()->set_step(server_step->step);
  Stream<v1::ForwardRequest, v1::ForwardResponse> stream(connection->channel(),
                                                         &Stub::PrepareAsyncForward, deadline);
  const v1::ForwardResponse::Result reply = transport.Exchange(stream, first);
  Result result{{}, reply.report(), prepared.warnings};
  result.outputs = transport.Receive(stream, reply.outputs(), reply.transfer(), result.report);
  for (const std::string& warning : reply.warnings()) {
    if (std::count(result.warnings.begin(), result.warnings.end(), warning) == 0) {
      result.warnings.push_back(warning);
    }
  }
  // A repeated Forward has read the same heads, and another thread may be asking for their ids.
  if (needs_.empty()) {
    heads_ = prepared.weights;
    for (const auto& [name, id] : reply.heads()) heads_[name] = id;
  }
  server_step_ = std::move(server_step);
  return result;
}

// After a move to another replica, refuses a named head that differs from the one last used. The
// server would refuse it too, but its error could not name the earlier replica.
void RemoteStep::RequireSameHeads(const Connection& connection, const Request& request,
                                  const Deadline& deadline) const {
  for (const auto& [input, tensor] : request.inputs) {
    if (!tensor.head || IsPinned(tensor)) continue;
    const std::string& name = tensor.head->name;
    const auto seen = session_->replicas().SeenElsewhere(connection.address(), name);
    if (!seen) continue;
    const auto held = CallUnary<v1::ListHeadsResponse>(connection.channel(), &Stub::AsyncListHeads,
                                                       v1::ListHeadsRequest(), deadline);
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
  const Deadline deadline = session_->DeadlineFor(context);
  Prepared prepared = Prepare(request, *backend);
  Result result;
  session_->WithRetries(deadline, [&](const auto& connection) {
    RequireSameHeads(*connection, prepared.request, deadline);
    try {
      result = Send(connection, prepared, *backend, deadline);
    } catch (const Error& error) {
      ExplainPinned(error, prepared.request);
      throw;
    }
    for (const auto& [name, tensor] : prepared.request.inputs) {
      if (!tensor.head) continue;
      session_->replicas().NoteHead(connection->address(), tensor.head->name, HeadOf(name));
    }
  });

  request_ = {
      request.loss,        {},         request.gradients, request.execution, request.sampling,
      request.scores_only, request.fp8};
  if (KeptEntries(result.report)) sampled_ = std::move(prepared.model);
  live_ = std::move(prepared.live);
  for (const auto& [name, tensor] : request.inputs) {
    const auto sent = prepared.request.inputs.find(name);
    if (sent == prepared.request.inputs.end()) continue;
    if (tensor.head) {
      request_.inputs[name] = tensor;
      const std::string before = session_->ExchangeNamedId(tensor.head->name, HeadOf(name));
      if (!IsPinned(tensor) && !before.empty() && before != HeadOf(name)) {
        result.warnings.push_back(
            fmt::format("{}: head '{}' has been replaced, and this call read the new content", name,
                        tensor.head->name));
      }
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
                            bool accept_entries, Backend& backend, const Deadline& deadline) {
  std::unique_ptr<ServerStep> server_step = std::move(server_step_);
  Connection& connection = *server_step->connection;
  v1::BackwardRequest first;
  v1::BackwardRequest::Begin& begin = *first.mutable_begin();
  begin.set_lease(connection.lease().id());
  begin.set_step(server_step->step);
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
    TensorTransport transport(*session_, connection, backend, deadline);
    for (const auto& [name, tensor] : upstream) {
      transport.Add(name, tensor, (*begin.mutable_upstream())[name]);
    }
    *begin.mutable_route() = transport.Route(bytes);
    Stream<v1::BackwardRequest, v1::BackwardResponse> stream(connection.channel(),
                                                             &Stub::PrepareAsyncBackward, deadline);
    const v1::BackwardResponse::Result reply = transport.Exchange(stream, first);
    server_step->open = false;
    Gradients gradients{{}, reply.report()};
    gradients.tensors =
        transport.Receive(stream, reply.gradients(), reply.transfer(), gradients.report);
    return gradients;
  } catch (const Error& error) {
    if (error.overloaded()) server_step_ = std::move(server_step);
    throw;
  }
}

Gradients RemoteStep::Backward(const TensorMap& inputs, const TensorMap& upstream,
                               const Context& context, const AccumulationFor& accumulation_for,
                               std::shared_ptr<Connection> home) {
  const CallLock::Held turn(calls_, context);
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  const Deadline deadline = session_->DeadlineFor(context);
  const Tensor* hidden = accumulation_for ? nullptr : HiddenForEntries(inputs, *backend);
  if (!home && server_step_ && !server_step_->connection->failed) home = server_step_->connection;
  Gradients gradients;
  const auto attempt = [&](const std::shared_ptr<Connection>& connection) {
    const auto accumulation =
        accumulation_for ? std::optional(accumulation_for(connection)) : std::nullopt;
    if (!server_step_ || server_step_->connection != connection) {
      server_step_ = nullptr;
      Send(connection, Repeat(inputs, *backend), *backend, deadline);
    }
    gradients = Fetch(upstream, accumulation, hidden != nullptr, *backend, deadline);
  };
  session_->WithRetries(deadline, attempt, std::move(home));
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
