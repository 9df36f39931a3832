// Takes one call's tensors to the server and its results back, by the connection's transport.
#pragma once

#include "client/cpp/session.h"
#include "kernels/pending_work.h"
#include "wire/incoming.h"
#include "wire/outgoing.h"

namespace lossd {

// Serves one attempt at one call, on the caller's thread. The order is Add for each tensor, Route,
// perhaps Stage, then either Exchange and Receive, or Send and Done. If it is destroyed sooner, its
// region is unmapped rather than reused.
class TensorTransport {
 public:
  // Tensors are on the host or on the backend's device, and results go to the latter.
  TensorTransport(Session& session, Connection& connection, Backend& backend,
                  const Deadline& deadline);

  bool shares_memory() const { return kind_ != Transport::kGrpc; }

  // A small tensor goes into the message unless `stream`. Tensors are sent in rising `order`.
  void Add(const std::string& name, const Tensor& tensor, v1::Tensor& message, bool stream = false,
           int order = 0) {
    outgoing_.Add(name, tensor, backend_, message, stream, order);
  }

  // After Add. Results of about `result_bytes` get room in shared memory.
  v1::Route Route(int64_t result_bytes = 0);

  // After Route. Over CUDA IPC, starts to copy the tensors, for a Send that is likely to follow.
  void Stage();

  // Sends the chunks: through lanes if the server has named a `transfer`, else through `stream`.
  // False if that has ended.
  template <class Request, class Response>
  bool Send(Stream<Request, Response>& stream, uint64_t transfer) {
    Begin();
    if (transfer != 0) SendByLanes(transfer);
    for (Request message; transfer == 0 && outgoing_.Next(copier_, *message.mutable_chunk());) {
      if (!stream.Write(message)) return false;
    }
    session_.sent += outgoing_.bytes();
    return true;
  }

  // Sends a Forward's or Backward's `first` message and its chunks, and reads the `result`.
  template <class Request, class Response>
  typename Response::Result Exchange(Stream<Request, Response>& stream, const Request& first) {
    Response response;
    const bool sent = stream.Write(first) && (first.begin().route().send_by_lanes()
                                                  ? stream.Close() && stream.Read(response) &&
                                                        Send(stream, response.transfer())
                                                  : Send(stream, 0) && stream.Close());
    if (!sent || !stream.Read(response) || !response.has_result()) stream.FailIncomplete();
    return std::move(*response.mutable_result());
  }

  // Reads the rest of that reply. The tensors that it returns are ready for any device stream.
  template <class Request, class Response>
  TensorMap Receive(Stream<Request, Response>& stream, const wire::Tensors& announced,
                    uint64_t transfer, v1::Report& report) {
    wire::Incoming incoming(wire::AllOf(announced), backend_,
                            [this](uint64_t id) { return RegionOf(id); });
    if (transfer != 0)
      ReceiveByLanes(transfer, incoming, wire::DeclaredBytes(wire::AllOf(announced)));
    for (Response message; stream.Read(message);) {
      if (message.has_chunk()) incoming.Put(message.chunk(), copier_);
      if (message.has_stages()) *report.mutable_stages() = message.stages();
    }
    stream.Finish();
    incoming.RequireAll();
    session_.received += incoming.landed_bytes();
    Done();
    return incoming.tensors();
  }

  // Says that the server has finished with the shared memory, so that another call may use it.
  void Done();

 private:
  using Lane = Stream<v1::LaneRequest, v1::LaneResponse>;

  void Borrow();
  void Begin();
  std::shared_ptr<const wire::Region> RegionOf(uint64_t id) const;
  void SendByLanes(uint64_t transfer);
  void ReceiveByLanes(uint64_t transfer, wire::Incoming& incoming, int64_t bytes);
  void RunLanes(uint64_t transfer, int64_t bytes,
                const std::function<void(Lane&, wire::Copier&)>& work);

  Session& session_;
  Connection& connection_;
  Backend& backend_;
  const Deadline& deadline_;
  const Device device_;
  Transport kind_;  // becomes kGrpc if no region can be had for the results
  wire::Copier copier_;
  std::unique_ptr<Mapping> mapping_;
  wire::Outgoing outgoing_;
  // Last, so that the copies end before their memory goes.
  std::optional<PendingWork> staged_;
};

}  // namespace lossd
