#include "server/rpc/service.h"

namespace lossd {

grpc::Status Service::Compute(Rpc* rpc, const v1::ComputeRequest* request,
                              v1::ComputeResponse* response) {
  return dispatcher_.Run("Compute", *rpc,
                         [&](ServerCall& call) { ServeCompute(call, *request, *response); });
}

grpc::Status Service::Forward(Rpc* rpc, ForwardStream* stream) {
  return dispatcher_.Run("Forward", *rpc, [&](ServerCall& call) { ServeForward(call, *stream); });
}

grpc::Status Service::Backward(Rpc* rpc, BackwardStream* stream) {
  return dispatcher_.Run("Backward", *rpc, [&](ServerCall& call) { ServeBackward(call, *stream); });
}

grpc::Status Service::PutHead(Rpc* rpc, PutHeadStream* stream) {
  return dispatcher_.Run("PutHead", *rpc, [&](ServerCall& call) { ServePutHead(call, *stream); });
}

grpc::Status Service::ListHeads(Rpc* rpc, const v1::ListHeadsRequest* request,
                                v1::ListHeadsResponse* response) {
  return dispatcher_.Run("ListHeads", *rpc, [&](ServerCall& call) {
    RefuseMalformed(*request);
    for (const HeadPtr& head : state_.named_heads.List(call.tenant)) {
      FillHead(*head, *response->add_heads());
    }
  });
}

grpc::Status Service::DropHead(Rpc* rpc, const v1::DropHeadRequest* request,
                               v1::DropHeadResponse* /*response*/) {
  return dispatcher_.Run("DropHead", *rpc, [&](ServerCall& call) {
    RefuseMalformed(*request);
    state_.named_heads.Drop(call.tenant, request->name());
  });
}

grpc::Status Service::Lease(Rpc* rpc, LeaseStream* stream) {
  return dispatcher_.Run(
      "Lease", *rpc, [&](ServerCall& call) { ServeLease(call, *stream); },
      Dispatcher::Record::kOnFailure);
}

grpc::Status Service::Lane(Rpc* rpc, LaneStream* stream) {
  return dispatcher_.Run(
      "Lane", *rpc, [&](ServerCall& call) { ServeLane(call, *stream); },
      Dispatcher::Record::kOnFailure);
}

grpc::Status Service::Share(Rpc* rpc, ShareStream* stream) {
  return dispatcher_.Run(
      "Share", *rpc, [&](ServerCall& call) { ServeShare(call, *stream); },
      Dispatcher::Record::kOnFailure);
}

grpc::Status Service::ReportTraining(Rpc* rpc, const v1::ReportTrainingRequest* request,
                                     v1::ReportTrainingResponse* /*response*/) {
  return dispatcher_.Run("ReportTraining", *rpc, [&](ServerCall& call) {
    RefuseMalformed(*request, /*allow_nan=*/true);
    call.record.run = request->run();
    Origin origin{.tenant = call.tenant, .request_id = call.record.request_id};
    if (request->has_rank()) origin.rank = request->rank();
    state_.Observe(request->run(), request->training(), origin);
  });
}

grpc::Status Service::GetStatus(Rpc* rpc, const v1::StatusRequest* /*request*/,
                                v1::StatusResponse* response) {
  return dispatcher_.Run("GetStatus", *rpc, [&](ServerCall& call) {
    *response = state_.Describe(state_.access.open() ? kEveryone : call.tenant);
  });
}

}  // namespace lossd
