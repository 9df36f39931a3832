#include "client/cpp/connection.h"

#include <unistd.h>

#include "server/rpc/wire.h"

namespace lossd {
namespace {

bool Forked() {
  static const pid_t first_user = getpid();
  return getpid() != first_user;
}

}  // namespace

void RefuseIfForked() {
  if (!Forked()) return;
  Fail(Code::kFailedPrecondition,
       "this process was forked after lossd connected, and gRPC does not survive a fork; call "
       "lossd from the parent, or start workers with the 'spawn' method");
}

std::unique_ptr<v1::Lossd::Stub> NewStub(const std::string& address) {
  RefuseIfForked();
  if (address.empty()) Refuse("address: got nothing, want HOST:PORT or unix:PATH");
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  // A connection of its own, so that it does not inherit another's reconnection backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // http_proxy would otherwise apply even to loopback.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Notices a server that has vanished in the middle of a long call.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 15'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return v1::Lossd::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
}

std::shared_ptr<Connection> Connection::Open(const std::string& address, const Patience& patience) {
  return {new Connection(address, patience), [](Connection* connection) {
            if (!Forked()) delete connection;
          }};
}

Connection::Connection(const std::string& address, const Patience& patience)
    : address_(address),
      stub_(NewStub(address)),
      lease_(*stub_, &v1::Lossd::Stub::PrepareAsyncLease, address, patience) {
  v1::LeaseResponse response;
  if (!lease_.Write({}) || !lease_.Read(response)) lease_.Broken();
  lease_id_ = response.lease();
  lease_.set_patience({Seconds(0), {}});  // The caller's context does not outlive this call.
}

void Connection::Release(uint64_t step) noexcept {
  if (Forked()) return;
  const std::lock_guard lock(mutex_);
  if (!std::exchange(lease_open_, false)) return;
  try {
    v1::LeaseRequest request;
    request.set_release_step(step);
    lease_.set_patience({Seconds(5), {}});
    lease_open_ = lease_.Write(request);
  } catch (const std::exception&) {
    // The write was cancelled, which ends the lease.
  }
}

}  // namespace lossd
