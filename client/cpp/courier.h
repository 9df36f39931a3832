// Takes one call's tensors to the server and its results back, by the connection's transport.
#pragma once

#include "client/cpp/session.h"
#include "kernels/awaited.h"
#include "wire/incoming.h"
#include "wire/outgoing.h"

namespace lossd {

class Courier {
 public:
  // Tensors are on the host or on the backend's device, and results go to the latter.
  Courier(Session& session, Connection& connection, Backend& backend, const Patience& patience);

  bool shares_memory() const { return transport_ != Transport::kGrpc; }

  // A small tensor goes into the message unless `stream`. Lower turns are sent first.
  void Add(const std::string& name, const Tensor& tensor, v1::Tensor& message, bool stream = false,
           int turn = 0) {
    outgoing_.Add(name, tensor, backend_, message, stream, turn);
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
    for (Request message; transfer == 0 && outgoing_.Next(mover_, *message.mutable_chunk());) {
      if (!stream.Write(message)) return false;
    }
    session_.sent += outgoing_.bytes();
    return true;
  }

  // All of a Forward or Backward up to its `result`.
  template <class Request, class Response>
  typename Response::Result Exchange(Stream<Request, Response>& stream, const Request& first) {
    Response response;
    const bool sent = stream.Write(first) && (first.begin().route().send_by_lanes()
                                                  ? stream.Close() && stream.Read(response) &&
                                                        Send(stream, response.transfer())
                                                  : Send(stream, 0) && stream.Close());
    if (!sent || !stream.Read(response) || !response.has_result()) stream.Broken();
    return std::move(*response.mutable_result());
  }

  // The rest. The tensors are whole, and ready for any stream.
  template <class Request, class Response>
  TensorMap Receive(Stream<Request, Response>& stream, const wire::Tensors& announced,
                    uint64_t transfer, v1::Report& report) {
    wire::Incoming incoming(wire::AllOf(announced), backend_,
                            [this](uint64_t id) { return RegionOf(id); });
    if (transfer != 0)
      ReceiveByLanes(transfer, incoming, wire::DeclaredBytes(wire::AllOf(announced)));
    for (Response message; stream.Read(message);) {
      if (message.has_chunk()) incoming.Put(message.chunk(), mover_);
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
                const std::function<void(Lane&, wire::Mover&)>& work);

  Session& session_;
  Connection& connection_;
  Backend& backend_;
  const Patience& patience_;
  const Device device_;
  const Transport transport_;
  wire::Mover mover_;
  std::unique_ptr<Mapping> mapping_;
  wire::Outgoing outgoing_;
  // Last, so that the copies end before their memory goes.
  std::optional<Awaited> staged_;
};

}  // namespace lossd
