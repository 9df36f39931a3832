#include "client/cpp/stream.h"

#include <grpc/grpc.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "base/files.h"
#include "wire/reason.h"
#include "wire/tensors.h"

namespace lossd {
namespace {

using std::chrono::system_clock;

std::shared_ptr<grpc::ChannelCredentials> CredentialsFor(const TlsFiles& tls) {
  if (tls.ca.empty() && tls.cert.empty() && tls.key.empty()) {
    return grpc::InsecureChannelCredentials();
  }
  if (tls.cert.empty() != tls.key.empty()) {
    Refuse("{}: got nothing, want both tls_cert and tls_key",
           tls.key.empty() ? "tls_key" : "tls_cert");
  }
  const auto read = [](const char* field, const std::string& path) {
    std::string text = path.empty() ? "" : ReadFile(field, path);
    if (!path.empty() && text.find("-----BEGIN") == std::string::npos) {
      Refuse("{}: got {}, want a PEM file", field, path);
    }
    return text;
  };
  return grpc::SslCredentials(
      {read("tls_ca", tls.ca), read("tls_key", tls.key), read("tls_cert", tls.cert)});
}

std::unique_ptr<Stub> NewStub(const std::string& address, const ClientOptions& options) {
  RefuseIfForked();
  // Never undone, or closing the last client could wait ten seconds for one of gRPC's pollers.
  static std::once_flag started;
  std::call_once(started, grpc_init);
  const std::string& token = options.token;
  if (std::any_of(token.begin(), token.end(), [](char c) { return c <= ' ' || c > '~'; })) {
    Refuse("token: got a space, a line break or the like, want printable ASCII");
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, wire::kFrameBytes);
  // Channels would otherwise share one connection, and its reconnection backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The client retries by itself, and gRPC would keep a copy of what is sent.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // http_proxy would otherwise apply even to loopback.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Notices a server that has vanished in the middle of a long call.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 15'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return v1::Lossd::NewStub(
      grpc::CreateCustomChannel(address, CredentialsFor(options.tls), arguments));
}

Reason ReasonOf(const grpc::Status& status, const grpc::ClientContext& rpc) {
  const auto& trailers = rpc.GetServerTrailingMetadata();
  if (const auto sent = trailers.find(wire::kReasonKey); sent != trailers.end()) {
    return wire::ParseReason({sent->second.data(), sent->second.size()});
  }
  // Servers of the first release send no reason. Their texts start with these fields.
  const Error error(static_cast<Code>(status.error_code()), status.error_message());
  for (const auto& [code, field, reason] :
       {std::tuple(Code::kResourceExhausted, "overloaded", Reason::kOverloaded),
        {Code::kNotFound, "lease", Reason::kLeaseNotFound},
        {Code::kNotFound, "named_head", Reason::kNamedHeadNotFound},
        {Code::kNotFound, "accumulator", Reason::kAccumulatorNotFound}}) {
    if (error.code() == code && error.about(field)) return reason;
  }
  return Reason::kNone;
}

// The server's own text comes first, as it starts with what is at fault.
[[noreturn]] void Throw(const grpc::Status& status, Reason reason, const std::string& address) {
  const auto code = static_cast<Code>(status.error_code());
  const std::string& text = status.error_message();
  if (code == Code::kInvalidArgument) throw Error(code, text);
  // The client never waits for the status of a call that it has cancelled itself.
  if (code == Code::kUnavailable || code == Code::kCancelled) {
    Fail(Code::kUnavailable, "cannot reach lossd at {}: {}", address, text);
  }
  Fail(code, reason, "{} (lossd at {})", text, address);
}

}  // namespace

Deadline::Deadline(Seconds limit, Context caller)
    : time(system_clock::now() +
           std::chrono::duration_cast<std::chrono::microseconds>(std::min(limit, Seconds(1e9)))),
      context(std::move(caller)) {}

Deadline Deadline::AtMost(Seconds limit) const {
  Deadline shorter(limit, context);
  shorter.time = std::min(shorter.time, time);
  return shorter;
}

bool Forked() {
  static const pid_t first_user = getpid();
  return getpid() != first_user;
}

void RefuseIfForked() {
  if (!Forked()) return;
  Fail(Code::kFailedPrecondition,
       "this process was forked after lossd connected, and gRPC does not survive a fork; call "
       "lossd from the parent, or start workers with the 'spawn' method");
}

Channel::Channel(std::string server, const ClientOptions& options)
    : address(std::move(server)), token(options.token), stub(NewStub(address, options)) {}

Rpc::Rpc(const Channel& channel, Deadline deadline)
    : address_(channel.address), deadline_(std::move(deadline)) {
  if (!channel.token.empty()) rpc_.AddMetadata("authorization", "Bearer " + channel.token);
}

void Rpc::End() {
  if (started_ && !finished_) rpc_.TryCancel();
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) {
  }
}

bool Rpc::Wait() {
  void* tag = nullptr;
  bool ok = false;
  try {
    do {
      deadline_.context.CheckInterrupt();
      if (deadline_.expired()) {
        Fail(Code::kDeadlineExceeded, "lossd at {} did not answer in time", address_);
      }
    } while (queue_.AsyncNext(&tag, &ok, system_clock::now() + std::chrono::milliseconds(20)) !=
             grpc::CompletionQueue::GOT_EVENT);
  } catch (...) {
    // The pending operation points at the caller's message, so it must end before that does.
    rpc_.TryCancel();
    queue_.Next(&tag, &ok);
    throw;
  }
  return ok;
}

void Rpc::WaitForStatus() {
  Wait();
  finished_ = true;
  if (!status_.ok()) Throw(status_, ReasonOf(status_, rpc_), address_);
}

}  // namespace lossd
