// Moves a call's tensors in and out: through its own stream, through lanes, or through a region.
#pragma once

#include "server/rpc/call.h"

namespace lossd {

// Allocates the tensors that a call has announced, and fills them from its chunks. If the client
// sends by lanes, the transfer is in the lease, for them to find, until this is destroyed. Owned by
// the call's handler.
class TensorReceiver {
 public:
  TensorReceiver(ServerCall& call, Lease& lease, const wire::Announced& announced,
                 const v1::Route& route, const std::set<std::string>& heads = {},
                 wire::Incoming::Counter landed = nullptr);
  TensorReceiver(const TensorReceiver&) = delete;
  ~TensorReceiver();

  const wire::Incoming& incoming() const { return *incoming_; }
  // 0 without lanes.
  uint64_t transfer() const { return transfer_; }

  // Tells the client which transfer its lanes must join, if it uses any.
  template <class Response, class Request>
  void AnnounceTransfer(ServerStream<Response, Request>& stream) const {
    if (transfer_ == 0) return;
    Response response;
    response.set_transfer(transfer_);
    ServerCall::Write(stream, response);
  }

  // Returns once all has landed. With `to_the_end`, the stream is read until the client closes it.
  template <class Response, class Request>
  void Finish(ServerStream<Response, Request>& stream, bool to_the_end = true) {
    const auto more = [&] { return to_the_end || !incoming_->WaitForAll({}); };
    for (Request message; transfer_ == 0 && more() && stream.Read(&message);) {
      if (!message.has_chunk()) Refuse("part: got another kind of message, want a chunk");
      RefuseMalformed(message);
      incoming_->Put(message.chunk(), call_.copier);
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

// Sends the tensors that a call returns. Call Add, then Begin, then Release as parts become ready,
// then Finish. Owned by the call's handler; destroying it ends any lanes that still wait.
class TensorSender {
 public:
  // Checks the route, so make it before the work.
  TensorSender(ServerCall& call, Lease& lease, const v1::Route& route);
  TensorSender(const TensorSender&) = delete;
  ~TensorSender();

  // Whether results of this size would go through lanes.
  bool ByLanes(int64_t bytes) const;

  // Unless `stream`, small tensors are read now. The one called `first` leaves first.
  void Add(const TensorMap& tensors, wire::Tensors& messages, bool stream,
           const std::string& first);
  // An EngineContext::place that has results of these sizes computed straight into the region, or
  // null unless all fit one on the device. Add must then get exactly these results, with `stream`.
  decltype(EngineContext::place) InRegion(const std::map<std::string, int64_t>& sizes) const;
  bool has_region() const { return region_ != nullptr; }
  // Returns the transfer for lanes to join, or 0.
  uint64_t Begin();
  void Release(const std::string& name, int64_t bytes) { outgoing_->Release(name, bytes); }

  // For when the device is done. Returns once all has been sent.
  template <class Response, class Request>
  void Finish(ServerStream<Response, Request>& stream) {
    outgoing_->ReleaseAll();
    for (Response message;
         transfer_ == 0 && outgoing_->Next(call_.copier, *message.mutable_chunk());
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
