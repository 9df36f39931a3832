// One call on the server, as its handler sees it.
#pragma once

#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "server/rpc/state.h"

namespace lossd {

template <class Response, class Request>
using ServerStream = grpc::ServerReaderWriter<Response, Request>;

// The caller, the record for metrics and the log, and a device stream for the call's copies. The
// Dispatcher makes one for the time that a handler runs.
class ServerCall {
 public:
  ServerCall(ServerState& state, grpc::ServerContext& rpc, Tenant caller, CallRecord& to_record,
             std::function<void()> end_record)
      : server(state),
        tenant(caller),
        copier(state.device, state.allocator),
        record(to_record),
        rpc_(rpc),
        end_record_(std::move(end_record)) {}

  Backend& backend() const { return copier.backend(); }
  bool cancelled() const { return rpc_.IsCancelled(); }
  void CheckCancelled() const;

  // Adds the time since the last stage ended to this one.
  void EndStage(double CallRecord::*stage);
  v1::Stages stages() const;

  // For a stream that now stays open as long as the client likes. Its record ends here, and a
  // shutdown does not wait for it.
  void MarkLongLived() { end_record_(); }

  template <class Response, class Request>
  typename Request::Begin ReadBegin(ServerStream<Response, Request>& stream) const {
    Request first;
    if (!stream.Read(&first) || !first.has_begin()) {
      CheckCancelled();
      Refuse("part: got no `begin`, want it first");
    }
    RefuseMalformed(first);
    return std::move(*first.mutable_begin());
  }

  template <class Response, class Request>
  static void Write(ServerStream<Response, Request>& stream, const Response& message) {
    if (!stream.Write(message)) Fail(Code::kCancelled, "the client left before the reply was sent");
  }

  // Ends a reply with the times of its stages, which go out together with the status.
  template <class Response, class Request>
  void WriteStages(ServerStream<Response, Request>& stream) const {
    Response response;
    *response.mutable_stages() = stages();
    stream.WriteLast(response, {});
  }

  // Refuses a caller on another host.
  void RequireSameHost() const;
  std::shared_ptr<const wire::Region> FindRegion(const Lease& lease, uint64_t id) const;

  ServerState& server;
  const Tenant tenant;
  wire::Copier copier;
  CallRecord& record;

 private:
  grpc::ServerContext& rpc_;
  const std::function<void()> end_record_;
  std::chrono::steady_clock::time_point stage_began_ = std::chrono::steady_clock::now();
};

}  // namespace lossd
