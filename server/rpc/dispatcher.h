// What happens around every call: authentication, errors, metrics and the log.
#pragma once

#include "server/rpc/call.h"

namespace lossd {

// Runs each call's handler on the gRPC thread that brought it, and counts the calls in flight.
// Owned by the Service. Thread-safe.
class Dispatcher {
 public:
  // Streams that only support other calls reach the metrics and the log only if they fail.
  enum class Record { kAlways, kOnFailure };

  // `on_fatal` is called once, when a call first finds the device broken.
  Dispatcher(ServerState& server, std::function<void()> on_fatal)
      : server_(server), on_fatal_(std::move(on_fatal)) {}

  // Identifies the caller, runs `handler`, and turns what it throws into a status and a reason.
  // `method` is the name in service.proto.
  grpc::Status Run(const char* method, grpc::ServerContext& rpc,
                   const std::function<void(ServerCall&)>& handler, Record when = Record::kAlways);

  // Turns new work away. Returns once no call, step or sum is left, or at the deadline.
  void Drain(std::chrono::system_clock::time_point deadline) const;

 private:
  ServerState& server_;
  const std::function<void()> on_fatal_;
  std::atomic<int64_t> in_flight_ = 0;
  std::atomic<int64_t> last_request_id_ = 0;  // for calls that bring no x-request-id
};

}  // namespace lossd
