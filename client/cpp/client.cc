#include "lossd/client.h"

#include "client/cpp/remote_step.h"
#include "client/cpp/uploads.h"
#include "engine/lookup.h"
#include "engine/losses/options.h"
#include "wire/heads.h"

namespace lossd {
namespace {

constexpr Seconds kReportTime(2);

template <class Response, class Start, class Request>
Response CallUnaryWithRetries(Session& session, Start start, const Request& request,
                              const Context& context, std::string* answered_by = nullptr) {
  const Deadline deadline = session.DeadlineFor(context);
  Response response;
  session.WithRetries(deadline, [&](const auto& connection) {
    response = CallUnary<Response>(connection->channel(), start, request, deadline);
    if (answered_by != nullptr) *answered_by = connection->address();
  });
  return response;
}

void CheckParts(const Tensor& weight, const NamedHead& named, Backend& backend) {
  CheckNamedHead(weight, named);
  if (weight.head) Refuse("weight: got head '{}', want a tensor", weight.head->name);
  OnBackend({{"weight", weight}}, "weight", backend);
  if (named.bias) OnBackend({{"bias", *named.bias}}, "bias", backend);
}

Result ForwardOn(std::shared_ptr<Session> session, const Request& request, const Context& context) {
  if (context.vocab_group != nullptr) {
    Refuse(
        "vocab_group: got one with a server, want an Engine; a server shards whole heads itself");
  }
  auto step = std::make_shared<RemoteStep>(std::move(session));
  Result result = step->Forward(request, context);
  if (!request.gradients.empty()) result.step = std::move(step);
  return result;
}

}  // namespace

RemoteHead::RemoteHead(v1::Head found)
    : Tensor{static_cast<DType>(found.dtype()), {found.shape().begin(), found.shape().end()}},
      info(std::move(found)) {
  const auto bias = info.has_bias() ? std::optional(Tensor{dtype, {rows()}}) : std::nullopt;
  head = std::make_shared<NamedHead>(
      NamedHead{info.name(), "", bias, info.logit_scale(), info.softcap()});
}

RemoteHead RemoteHead::Pinned() const {
  NamedHead named = *head;
  named.id = info.id();
  RemoteHead pinned = *this;
  pinned.head = std::make_shared<NamedHead>(std::move(named));
  return pinned;
}

bool RemoteHead::Holds(const Tensor& weight, const std::optional<Tensor>& bias,
                       const Context& context) const {
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  const NamedHead named{info.name(), "", bias, info.logit_scale(), info.softcap()};
  CheckParts(weight, named, *backend);
  return NamedHeadId(*backend, weight, named) == info.id();
}

Client::Client(const std::string& address, const ClientOptions& options, const Context& context)
    : session_(std::make_shared<Session>(address, options, ChannelSettings(options), context)) {}

std::vector<std::string> Client::OnOtherReplicas(const std::string& own, const Context& context,
                                                 const std::function<void(Client&)>& work) {
  ClientOptions options = session_->options();
  options.reconnect_seconds = 0;
  if (options.transport != Transport::kGrpc) options.transport = Transport::kAuto;
  std::vector<std::string> away;
  for (const std::string& address : session_->replicas().InOrder()) {
    if (address == own) continue;
    try {
      Client other(std::make_shared<Session>(address, options, session_->settings(), context));
      work(other);
      session_->sent += other.traffic().sent;
    } catch (const Error& error) {
      if (error.code() != Code::kUnavailable && error.code() != Code::kDeadlineExceeded) throw;
      away.push_back(address);
    }
  }
  return away;
}

Result Client::Forward(const Request& request, const Context& context) {
  return ForwardOn(session_, request, context);
}

std::future<Result> Client::ForwardAsync(Request request, Context context) {
  return std::async(std::launch::async, ForwardOn, session_, std::move(request),
                    std::move(context));
}

RemoteHead Client::PutHead(const std::string& name, const HeadParts& parts,
                           const Context& context) {
  RefuseIfForked();
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  if (parts.softcap) RequirePositive("softcap", *parts.softcap);
  CheckParts(parts.weight, {name, "", parts.bias, parts.logit_scale, parts.softcap.value_or(0)},
             *backend);
  const Deadline deadline = session_->DeadlineFor(context);
  v1::Head info;
  std::string own;
  session_->WithRetries(deadline, [&](const auto& connection) {
    info = PutNamedHead(*session_, *connection, name, parts, *backend, deadline);
    own = connection->address();
  });
  session_->replicas().NoteHead(own, name, info.id());
  session_->ExchangeNamedId(name, info.id());
  RemoteHead head(info);
  head.missed = OnOtherReplicas(own, context, [&](Client& other) {
    // Every rank of a job may be putting the same head.
    const auto is_same = [&](const RemoteHead& held) {
      return held.info.name() == name && held.info.id() == info.id();
    };
    if (std::ranges::none_of(other.ListHeads(context), is_same))
      other.PutHead(name, parts, context);
  });
  return head;
}

std::vector<RemoteHead> Client::ListHeads(const Context& context) {
  std::string own;
  const auto response = CallUnaryWithRetries<v1::ListHeadsResponse>(
      *session_, &Stub::AsyncListHeads, v1::ListHeadsRequest(), context, &own);
  for (const v1::Head& head : response.heads()) {
    session_->replicas().NoteListed(own, head.name(), head.id());
  }
  return {response.heads().begin(), response.heads().end()};
}

RemoteHead Client::FindHead(const std::string& name, const Context& context) {
  std::string known;
  for (const RemoteHead& head : ListHeads(context)) {
    if (head.info.name() == name) {
      session_->ExchangeNamedId(name, head.info.id());
      return head;
    }
    known += (known.empty() ? "" : ", ") + head.info.name();
  }
  Fail(Code::kNotFound, "name: got '{}', want one of the server's heads: {}", name,
       known.empty() ? "it has none" : known);
}

std::string Client::LastSeenId(const std::string& name) const { return session_->NamedId(name); }

void Client::DropHead(const std::string& name, const Context& context) {
  v1::DropHeadRequest request;
  request.set_name(name);
  bool dropped = false;
  OnOtherReplicas(replica(), context, [&](Client& other) {
    try {
      other.DropHead(name, context);
      dropped = true;
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound) throw;
    }
  });
  try {
    CallUnaryWithRetries<v1::DropHeadResponse>(*session_, &Stub::AsyncDropHead, request, context);
  } catch (const Error& error) {
    if (!dropped || error.code() != Code::kNotFound) throw;
  }
}

void Client::Report(const v1::Training& training, const Context& context) {
  v1::ReportTrainingRequest request;
  request.set_run(session_->options().run);
  request.set_rank(session_->replicas().rank());
  *request.mutable_training() = training;
  const std::shared_ptr<Connection> connection = session_->connection();
  if (!connection) Fail(Code::kUnavailable, "the server is away");
  CallUnary<v1::ReportTrainingResponse>(connection->channel(), &Stub::AsyncReportTraining, request,
                                        {kReportTime, context});
}

v1::StatusResponse Client::Status(const Context& context) {
  return CallUnaryWithRetries<v1::StatusResponse>(*session_, &Stub::AsyncGetStatus,
                                                  v1::StatusRequest(), context);
}

std::string Client::replica() const {
  const std::shared_ptr<Connection> connection = session_->connection();
  return connection ? connection->address() : session_->replicas().InOrder().front();
}

Transport Client::transport(const Context& context) {
  const Deadline deadline = session_->DeadlineFor(context);
  Transport transport = Transport::kGrpc;
  session_->WithRetries(deadline, [&](const auto& connection) {
    transport = connection->regions().TransportFor(session_->MovingDevice(context.placement.device),
                                                   deadline);
  });
  return transport;
}

Traffic Client::traffic() const { return {session_->sent, session_->received}; }

v1::StatusResponse Client::StatusOf(const std::string& address, const ClientOptions& options) {
  return CallUnary<v1::StatusResponse>(Channel(address, ChannelSettings(options)),
                                       &Stub::AsyncGetStatus, v1::StatusRequest(),
                                       {Seconds(options.connect_seconds), {}});
}

}  // namespace lossd
