#include "server/rpc/call.h"

#include "server/rpc/access.h"
#include "server/shard/leader.h"

namespace lossd {
namespace {

constexpr auto kPoll = std::chrono::milliseconds(20);

}  // namespace

PlaceHead PlaceIn(shard::Leader* group) {
  if (group == nullptr) return nullptr;
  return std::bind_front(&shard::Leader::Place, group);
}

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

Reception::Reception(ServerCall& call, Lease& lease, const wire::Announced& announced,
                     const v1::Route& route, const std::set<std::string>& heads,
                     wire::Incoming::Counter landed)
    : call_(call), lease_(lease) {
  wire::Incoming::FindRegion find;
  // Lanes may outlast this call, and carry only data.
  if (!route.send_by_lanes()) find = [&](uint64_t id) { return call.FindRegion(lease, id); };
  incoming_ = std::make_shared<wire::Incoming>(announced, call.backend(), find, std::move(landed),
                                               PlaceIn(call.group), heads);
  if (route.send_by_lanes()) {
    transfer_ = lease.transfers.Add(std::make_shared<Transfer>(Transfer{incoming_, nullptr}));
  }
}

Reception::~Reception() {
  lease_.transfers.Take(transfer_);
  call_.record.received_bytes += incoming_->landed_bytes();
  if (call_.record.transport.empty()) call_.record.transport = incoming_->transport();
}

void Reception::Complete() {
  while (transfer_ != 0 && !incoming_->WaitForAll(kPoll)) call_.CheckCancelled();
  if (!incoming_->WaitForAll({})) call_.CheckCancelled();
  incoming_->RequireAll();
}

Delivery::Delivery(ServerCall& call, Lease& lease, const v1::Route& route)
    : call_(call), lease_(lease), lanes_allowed_(route.receive_by_lanes()) {
  if (route.has_result_region()) region_ = call.FindRegion(lease, route.result_region());
}

Delivery::~Delivery() {
  lease_.transfers.Take(transfer_);
  outgoing_->Abort(Error(Code::kCancelled, "the call has ended"));
}

bool Delivery::ByLanes(int64_t bytes) const {
  return lanes_allowed_ && !region_ && bytes >= wire::kLanesFromBytes;
}

decltype(EngineContext::place) Delivery::InRegion(
    const std::map<std::string, int64_t>& sizes) const {
  std::map<std::string, int64_t> offsets;
  int64_t end = 0;
  for (const auto& [name, bytes] : sizes) {
    offsets[name] = std::exchange(end, end + wire::Outgoing::RoomFor(bytes));
  }
  const Device device = call_.backend().device();
  if (!region_ || region_->on_host != device.is_cpu() || end > region_->bytes) return nullptr;
  return [offsets, region = region_, device](const std::string& name, Tensor& result) {
    result.data = region->data() + offsets.at(name);
    result.device = device;
    result.owner = region->memory;
  };
}

void Delivery::Add(const TensorMap& tensors, wire::Tensors& messages, bool stream,
                   const std::string& first) {
  for (const auto& [name, tensor] : tensors) {
    outgoing_->Add(name, tensor, call_.backend(), messages[name], stream, name == first ? 0 : 1);
  }
}

uint64_t Delivery::Begin() {
  if (region_ && region_->bytes < outgoing_->region_bytes()) region_ = nullptr;
  if (region_) call_.record.transport = region_->transport();
  outgoing_->Begin(region_);
  if (ByLanes(outgoing_->streamed_bytes())) {
    transfer_ = lease_.transfers.Add(std::make_shared<Transfer>(Transfer{nullptr, outgoing_}));
  }
  return transfer_;
}

void Delivery::Complete() {
  while (!outgoing_->WaitUntilSent(kPoll)) call_.CheckCancelled();
  call_.record.sent_bytes += outgoing_->bytes();
  call_.EndStage(&CallRecord::send_seconds);
}

}  // namespace lossd
