#include "server/rpc/tensor_transfer.h"

namespace lossd {
namespace {

constexpr auto kCancellationPoll = std::chrono::milliseconds(20);

}  // namespace

TensorReceiver::TensorReceiver(ServerCall& call, Lease& lease, const wire::Announced& announced,
                               const v1::Route& route, const std::set<std::string>& heads,
                               wire::Incoming::Counter landed)
    : call_(call), lease_(lease) {
  wire::Incoming::FindRegion find;
  // A lane may outlive this call, so its chunks may not refer to a region through `call`.
  if (!route.send_by_lanes()) find = [&](uint64_t id) { return call.FindRegion(lease, id); };
  incoming_ = std::make_shared<wire::Incoming>(announced, call.backend(), find, std::move(landed),
                                               call.server.HeadPlacer(), heads);
  if (route.send_by_lanes()) {
    transfer_ = lease.transfers.Add(std::make_shared<Transfer>(Transfer{incoming_, nullptr}));
  }
}

TensorReceiver::~TensorReceiver() {
  lease_.transfers.Take(transfer_);
  call_.record.received_bytes += incoming_->landed_bytes();
  if (call_.record.transport.empty()) call_.record.transport = incoming_->transport();
}

void TensorReceiver::Complete() {
  while (transfer_ != 0 && !incoming_->WaitForAll(kCancellationPoll)) call_.CheckCancelled();
  if (!incoming_->WaitForAll({})) call_.CheckCancelled();
  incoming_->RequireAll();
}

TensorSender::TensorSender(ServerCall& call, Lease& lease, const v1::Route& route)
    : call_(call), lease_(lease), lanes_allowed_(route.receive_by_lanes()) {
  if (route.has_result_region()) region_ = call.FindRegion(lease, route.result_region());
}

TensorSender::~TensorSender() {
  lease_.transfers.Take(transfer_);
  outgoing_->Abort(Error(Code::kCancelled, "the call has ended"));
}

bool TensorSender::ByLanes(int64_t bytes) const {
  return lanes_allowed_ && !region_ && bytes >= wire::kLanesFromBytes;
}

decltype(EngineContext::place) TensorSender::InRegion(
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

void TensorSender::Add(const TensorMap& tensors, wire::Tensors& messages, bool stream,
                       const std::string& first) {
  for (const auto& [name, tensor] : tensors) {
    outgoing_->Add(name, tensor, call_.backend(), messages[name], stream, name == first ? 0 : 1);
  }
}

uint64_t TensorSender::Begin() {
  if (region_ && region_->bytes < outgoing_->region_bytes()) region_ = nullptr;
  if (region_) call_.record.transport = region_->transport();
  outgoing_->Begin(region_);
  if (ByLanes(outgoing_->streamed_bytes())) {
    transfer_ = lease_.transfers.Add(std::make_shared<Transfer>(Transfer{nullptr, outgoing_}));
  }
  return transfer_;
}

void TensorSender::Complete() {
  while (!outgoing_->WaitUntilSent(kCancellationPoll)) call_.CheckCancelled();
  call_.record.sent_bytes += outgoing_->bytes();
  call_.EndStage(&CallRecord::send_seconds);
}

}  // namespace lossd
