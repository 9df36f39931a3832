// The gRPC service. service.proto is its contract.
#pragma once

#include "lossd/v1/service.grpc.pb.h"
#include "server/rpc/dispatcher.h"
#include "server/rpc/handlers/handlers.h"

namespace lossd {

// Passes each RPC through the Dispatcher to its handler. gRPC's threads run the handlers, which
// only move bytes; the workers compute. Owned by the Server.
class Service final : public v1::Lossd::Service {
 public:
  using Rpc = grpc::ServerContext;

  // See ServerState and Dispatcher for the arguments.
  Service(const ServerOptions& options, std::string socket_folder, std::function<void()> on_fatal)
      : state_(options, std::move(socket_folder)), dispatcher_(state_, std::move(on_fatal)) {}

  grpc::Status Compute(Rpc* rpc, const v1::ComputeRequest* request,
                       v1::ComputeResponse* response) override;
  grpc::Status Forward(Rpc* rpc, ForwardStream* stream) override;
  grpc::Status Backward(Rpc* rpc, BackwardStream* stream) override;
  grpc::Status PutHead(Rpc* rpc, PutHeadStream* stream) override;
  grpc::Status ListHeads(Rpc* rpc, const v1::ListHeadsRequest* request,
                         v1::ListHeadsResponse* response) override;
  grpc::Status DropHead(Rpc* rpc, const v1::DropHeadRequest* request,
                        v1::DropHeadResponse* response) override;
  grpc::Status Lease(Rpc* rpc, LeaseStream* stream) override;
  grpc::Status Lane(Rpc* rpc, LaneStream* stream) override;
  grpc::Status Share(Rpc* rpc, ShareStream* stream) override;
  grpc::Status ReportTraining(Rpc* rpc, const v1::ReportTrainingRequest* request,
                              v1::ReportTrainingResponse* response) override;
  grpc::Status GetStatus(Rpc* rpc, const v1::StatusRequest* request,
                         v1::StatusResponse* response) override;

  ServerState& state() { return state_; }
  const Dispatcher& dispatcher() const { return dispatcher_; }

 private:
  ServerState state_;
  Dispatcher dispatcher_;
};

}  // namespace lossd
