// The gRPC service. service.proto is its contract.
#pragma once

#include <atomic>
#include <chrono>

#include "lossd/v1/service.grpc.pb.h"
#include "server/engine/engine.h"
#include "server/rpc/leases.h"
#include "server/rpc/wire.h"
#include "server/rpc/worker.h"

namespace lossd {

// Handler threads only move bytes. The worker computes.
class Service final : public v1::Lossd::Service {
 public:
  template <class Response, class Request>
  using Stream = grpc::ServerReaderWriter<Response, Request>;

  // `on_fatal` is called when the device has failed for good.
  Service(Device device, int64_t workspace_bytes, std::function<void()> on_fatal);

  grpc::Status Compute(grpc::ServerContext* rpc, const v1::ComputeRequest* request,
                       v1::ComputeResponse* response) override;
  grpc::Status Lease(grpc::ServerContext* rpc,
                     Stream<v1::LeaseResponse, v1::LeaseRequest>* stream) override;
  grpc::Status PutHead(grpc::ServerContext* rpc,
                       Stream<v1::PutHeadResponse, v1::PutHeadRequest>* stream) override;
  grpc::Status Forward(grpc::ServerContext* rpc,
                       Stream<v1::ForwardResponse, v1::ForwardRequest>* stream) override;
  grpc::Status Backward(grpc::ServerContext* rpc,
                        Stream<v1::BackwardResponse, v1::BackwardRequest>* stream) override;
  grpc::Status GetStatus(grpc::ServerContext* rpc, const v1::StatusRequest* request,
                         v1::StatusResponse* response) override;

  v1::StatusResponse Describe();

  // Returns once no call but the lease streams is in flight, or at the deadline.
  void Drain(std::chrono::system_clock::time_point deadline) const;

 private:
  // Turns exceptions into statuses, and logs them.
  grpc::Status Handle(const char* method, grpc::ServerContext& rpc,
                      const std::function<void(Backend&)>& body);
  // Resolves heads, and announces the other inputs to `receiver`.
  Request Begin(const v1::Call& call, wire::Receiver& receiver, OpenStep& step) const;
  void OnWorker(grpc::ServerContext& rpc, const std::function<void(const Context&)>& job);

  const Placement transfers_;
  const int64_t request_limit_;
  const std::function<void()> on_fatal_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  Engine engine_;
  HeadStore heads_;
  Leases leases_;
  Worker worker_;
  std::atomic<int64_t> forwards_ = 0;
  std::atomic<int64_t> in_flight_ = 0;
};

}  // namespace lossd
