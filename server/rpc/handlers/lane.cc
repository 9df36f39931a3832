// The Lane call.

#include "server/rpc/handlers/handlers.h"

namespace lossd {
namespace {

// Carries some of another call's chunks, in the direction of that call's transfer. A failure here
// aborts the transfer, so it is the other call that reports it. The lane itself ends with OK.
class LaneHandler {
 public:
  LaneHandler(ServerCall& call, LaneStream& stream)
      : call_(call),
        stream_(stream),
        begin_(call.ReadBegin(stream)),
        lease_(call.server.leases.Find(call.tenant, begin_.lease())) {}

  void Run() {
    std::shared_ptr<Transfer> transfer = FindTransfer();
    call_.MarkLongLived();  // Metrics and shutdown count the call that it serves.
    if (!transfer) return;
    if (transfer->outgoing) return Send(*transfer->outgoing);
    transfer = nullptr;
    Receive();
  }

 private:
  // Null once the other call has ended.
  std::shared_ptr<Transfer> FindTransfer() const {
    return lease_->transfers.Find(begin_.transfer());
  }

  // Holds the transfer only while it stores a chunk, so that a silent lane keeps no tensor alive.
  void Receive() {
    for (v1::LaneRequest message; stream_.Read(&message);) {
      const std::shared_ptr<Transfer> transfer = FindTransfer();
      if (!transfer) return;
      try {
        RefuseMalformed(message);
        transfer->incoming->Put(message.chunk(), call_.copier);
      } catch (const Error& error) {
        return transfer->incoming->Abort(error);
      }
    }
    if (const auto transfer = FindTransfer(); transfer && call_.cancelled()) {
      transfer->incoming->Abort(Error(Code::kUnavailable, "lane: its connection was lost"));
    }
  }

  void Send(wire::Outgoing& outgoing) {
    try {
      for (v1::LaneResponse message; outgoing.Next(call_.copier, *message.mutable_chunk());
           outgoing.Sent()) {
        if (!stream_.Write(message)) Fail(Code::kUnavailable, "lane: its connection was lost");
      }
    } catch (const Error& error) {
      outgoing.Abort(error);
    }
  }

  ServerCall& call_;
  LaneStream& stream_;
  const v1::LaneRequest::Begin begin_;
  const std::shared_ptr<Lease> lease_;
};

}  // namespace

void ServeLane(ServerCall& call, LaneStream& stream) { LaneHandler(call, stream).Run(); }

}  // namespace lossd
