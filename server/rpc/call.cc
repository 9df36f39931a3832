#include "server/rpc/call.h"

namespace lossd {

void ServerCall::CheckCancelled() const {
  if (cancelled()) Fail(Code::kCancelled, "the client cancelled the call, or its deadline passed");
}

void ServerCall::EndStage(double CallRecord::*stage) {
  const auto now = std::chrono::steady_clock::now();
  record.*stage += std::chrono::duration<double>(now - std::exchange(stage_began_, now)).count();
}

v1::Stages ServerCall::stages() const {
  v1::Stages stages;
  stages.set_receive_seconds(record.receive_seconds);
  stages.set_queue_seconds(record.queue_seconds);
  stages.set_compute_seconds(record.compute_seconds);
  stages.set_send_seconds(record.send_seconds);
  return stages;
}

void ServerCall::RequireSameHost() const {
  if (!IsOnThisHost(record.peer)) Fail(Code::kPermissionDenied, "the client is on another host");
}

std::shared_ptr<const wire::Region> ServerCall::FindRegion(const Lease& lease, uint64_t id) const {
  RequireSameHost();
  auto region = lease.regions.Find(id);
  if (!region) Fail(Code::kNotFound, "region: got {}, want one that this lease shares", id);
  return region;
}

}  // namespace lossd
