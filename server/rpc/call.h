// One call on the server, and the movement of its tensors.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/sync_stream.h>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "server/rpc/leases.h"
#include "server/rpc/options.h"
#include "server/telemetry/telemetry.h"

namespace lossd {

template <class Response, class Request>
using ServerStream = grpc::ServerReaderWriter<Response, Request>;

// Null without a group.
PlaceHead PlaceIn(shard::Leader* group);

class ServerCall {
 public:
  ServerCall(grpc::ServerContext& context, Tenant caller, Device device, Allocator* allocator,
             CallRecord& to_record)
      : rpc(context), tenant(caller), mover(device, allocator), record(to_record) {}

  Backend& backend() const { return mover.backend(); }
  bool cancelled() const { return rpc.IsCancelled(); }
  void CheckCancelled() const;

  // Adds the time since the last stage ended to this one.
  void EndStage(double CallRecord::*stage);
  v1::Stages stages() const;

  // For a stream that stays open from now on: its record ends here, and a shutdown does not wait.
  void Linger() { on_linger(); }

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

  // Refuses a caller on another host.
  void RequireSameHost() const;
  std::shared_ptr<const wire::Region> FindRegion(const Lease& lease, uint64_t id) const;

  grpc::ServerContext& rpc;
  const Tenant tenant;
  wire::Mover mover;
  CallRecord& record;
  std::function<void()> on_linger;
  shard::Leader* group = nullptr;  // of a sharded server

 private:
  std::chrono::steady_clock::time_point stage_began_ = std::chrono::steady_clock::now();
};

// The tensors that a call receives, through its own stream or through lanes.
class Reception {
 public:
  Reception(ServerCall& call, Lease& lease, const wire::Announced& announced,
            const v1::Route& route, const std::set<std::string>& heads = {},
            wire::Incoming::Counter landed = nullptr);
  Reception(const Reception&) = delete;
  ~Reception();

  const wire::Incoming& incoming() const { return *incoming_; }
  // 0 without lanes.
  uint64_t transfer() const { return transfer_; }

  // Returns once all has landed. With `to_the_end`, the stream is read until the client closes it.
  template <class Response, class Request>
  void Finish(ServerStream<Response, Request>& stream, bool to_the_end = true) {
    const auto more = [&] { return to_the_end || !incoming_->WaitForAll({}); };
    for (Request message; transfer_ == 0 && more() && stream.Read(&message);) {
      if (!message.has_chunk()) Refuse("part: got another kind of message, want a chunk");
      RefuseMalformed(message);
      incoming_->Put(message.chunk(), call_.mover);
    }
    Complete();
  }

 private:
  void Complete();

  ServerCall& call_;
  Lease& lease_;
  std::shared_ptr<wire::Incoming> incoming_;
  uint64_t transfer_ = 0;
};

// The tensors that a call returns, through a region, through lanes or through its own stream.
class Delivery {
 public:
  // Checks the route, so make it before the work.
  Delivery(ServerCall& call, Lease& lease, const v1::Route& route);
  Delivery(const Delivery&) = delete;
  ~Delivery();

  // Whether results of this size would go through lanes.
  bool ByLanes(int64_t bytes) const;

  // Unless `stream`, small tensors are read now. The one called `first` leaves first.
  void Add(const TensorMap& tensors, wire::Tensors& messages, bool stream,
           const std::string& first);
  // A EngineContext::place for results of these sizes, which Add must then be given and told to
  // stream. Null unless they all fit a region on the device.
  decltype(EngineContext::place) InRegion(const std::map<std::string, int64_t>& sizes) const;
  bool has_region() const { return region_ != nullptr; }
  // After Add. The transfer for lanes to join, or 0.
  uint64_t Begin();
  void Release(const std::string& name, int64_t bytes) { outgoing_->Release(name, bytes); }

  // For when the device is done. Returns once all has been sent.
  template <class Response, class Request>
  void Finish(ServerStream<Response, Request>& stream) {
    outgoing_->ReleaseAll();
    for (Response message; transfer_ == 0 && outgoing_->Next(call_.mover, *message.mutable_chunk());
         outgoing_->Sent()) {
      ServerCall::Write(stream, message);
    }
    Complete();
  }

 private:
  void Complete();

  ServerCall& call_;
  Lease& lease_;
  const bool lanes_allowed_;
  std::shared_ptr<const wire::Region> region_;
  const std::shared_ptr<wire::Outgoing> outgoing_ = std::make_shared<wire::Outgoing>();
  uint64_t transfer_ = 0;
};

}  // namespace lossd
