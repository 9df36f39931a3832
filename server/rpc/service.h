// The gRPC service. service.proto is its contract.
#pragma once

#include <atomic>
#include <chrono>
#include <set>

#include "lossd/v1/service.grpc.pb.h"
#include "server/rpc/access.h"
#include "server/rpc/call.h"
#include "server/rpc/options.h"
#include "server/rpc/worker.h"

namespace lossd {

// Handler threads only move bytes. The workers compute.
class Service final : public v1::Lossd::Service {
 public:
  using Rpc = grpc::ServerContext;

  // Loads the heads. `socket_folder` is that of a Unix socket that the server listens on.
  Service(const ServerOptions& options, std::string socket_folder, std::function<void()> on_fatal);

  // service_steps.cc
  grpc::Status Compute(Rpc* rpc, const v1::ComputeRequest* request,
                       v1::ComputeResponse* response) override;
  grpc::Status Forward(Rpc* rpc,
                       ServerStream<v1::ForwardResponse, v1::ForwardRequest>* stream) override;
  grpc::Status Backward(Rpc* rpc,
                        ServerStream<v1::BackwardResponse, v1::BackwardRequest>* stream) override;
  // service_heads.cc
  grpc::Status PutHead(Rpc* rpc,
                       ServerStream<v1::PutHeadResponse, v1::PutHeadRequest>* stream) override;
  grpc::Status ListHeads(Rpc* rpc, const v1::ListHeadsRequest* request,
                         v1::ListHeadsResponse* response) override;
  grpc::Status DropHead(Rpc* rpc, const v1::DropHeadRequest* request,
                        v1::DropHeadResponse* response) override;
  // service_transport.cc
  grpc::Status Lease(Rpc* rpc, ServerStream<v1::LeaseResponse, v1::LeaseRequest>* stream) override;
  grpc::Status Lane(Rpc* rpc, ServerStream<v1::LaneResponse, v1::LaneRequest>* stream) override;
  grpc::Status Share(Rpc* rpc, ServerStream<v1::ShareResponse, v1::ShareRequest>* stream) override;
  // service.cc
  grpc::Status ReportTraining(Rpc* rpc, const v1::ReportTrainingRequest* request,
                              v1::ReportTrainingResponse* response) override;
  grpc::Status GetStatus(Rpc* rpc, const v1::StatusRequest* request,
                         v1::StatusResponse* response) override;

  // What a tenant may see; with kEveryone, all.
  v1::StatusResponse Describe(Tenant tenant);

  // Returns once no call but the lingering streams is in flight, or at the deadline.
  void Drain(std::chrono::system_clock::time_point deadline) const;

 private:
  struct Activity {
    int64_t forwards = 0;
    int64_t tokens = 0;
    std::set<std::string> runs;
  };

  // Identifies the caller, turns exceptions into statuses, and records the call unless it is
  // `quiet` and succeeds.
  grpc::Status Handle(const char* method, Rpc& rpc, const std::function<void(ServerCall&)>& body,
                      bool quiet = false);
  void Observe(Tenant tenant, const std::string& run, const v1::Training& training);

  // Finds the heads and checks the limits. The other inputs go into `announced`.
  std::shared_ptr<OpenStep> Admit(ServerCall& call, const v1::Call& message,
                                  const lossd::Lease* lease, wire::Announced& announced);
  void NoteForward(ServerCall& call, OpenStep& open, const EngineResult& result);
  void NoteBackward(const OpenStep& open, const v1::Report& report);

  void LoadHeads(const std::vector<std::string>& specs);
  HeadPtr PutCached(ServerCall& call, ServerStream<v1::PutHeadResponse, v1::PutHeadRequest>& stream,
                    const v1::PutHeadRequest::Begin& begin, lossd::Lease& lease);
  HeadPtr PutNamed(ServerCall& call, ServerStream<v1::PutHeadResponse, v1::PutHeadRequest>& stream,
                   const v1::PutHeadRequest::Begin& begin, lossd::Lease& lease);

  const Device device_;
  Allocator* const allocator_;
  shard::Leader* const group_;
  const std::string socket_folder_;
  const std::function<void()> on_fatal_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  const Access access_;
  Admission admission_;
  NamedHeads named_;
  HeadCache cache_;
  Leases leases_;
  Worker worker_;
  Worker express_;  // for small requests, so that they never wait behind a huge one
  std::atomic<bool> healthy_ = true;
  std::atomic<int64_t> in_flight_ = 0;
  std::atomic<int64_t> requests_ = 0;
  std::mutex mutex_;
  std::map<Tenant, Activity> activity_;     // guarded by mutex_
  std::atomic<Telemetry*> runs_ = nullptr;  // `telemetry_`, once scrapes may use it
  Telemetry telemetry_;                     // last, as it calls Describe
};

void Fill(const Head& head, v1::Head& message);

}  // namespace lossd
