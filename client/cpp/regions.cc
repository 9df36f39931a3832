#include "client/cpp/regions.h"

#include <bit>

#include "wire/mover.h"

namespace lossd {
namespace {

constexpr int64_t kSmallest = 2 << 20;

// Mapping is slow, so sizes come in steps of at most an eighth.
int64_t SizeFor(int64_t bytes) {
  return RoundUp(bytes, std::max<int64_t>(kSmallest, std::bit_floor<uint64_t>(bytes) / 8));
}

// As against an error that any call would get.
bool IsAboutTheTransport(const Error& error) {
  return error.code() == Code::kFailedPrecondition || error.code() == Code::kPermissionDenied ||
         error.code() == Code::kResourceExhausted || error.code() == Code::kInternal;
}

Buffer Open(const v1::ShareResponse& response, bool on_host, Device device, int64_t bytes) {
  wire::Mover mover(device);
  Buffer memory =
      on_host ? wire::MapSharedFile(wire::Handover::Take(response.handle(), response.proof()),
                                    bytes, mover.backend())
              : mover.backend().Import(response.handle());
  std::string start(response.proof().size(), '\0');
  mover.backend().Copy(start.data(), memory->data(), std::ssize(start));
  mover.backend().Synchronize();
  if (start != response.proof()) {
    Fail(Code::kFailedPrecondition, "the memory that was opened is not the server's");
  }
  return memory;
}

// Throws what any call under the lease would. A lane without a transfer does nothing else.
void RequireLease(const Channel& channel, const std::string& lease, const Patience& patience) {
  Stream<v1::LaneRequest, v1::LaneResponse> lane(channel, &Stub::PrepareAsyncLane, patience);
  v1::LaneRequest request;
  request.mutable_begin()->set_lease(lease);
  lane.Write(request);
  lane.Finish();
}

}  // namespace

std::unique_ptr<Mapping> Regions::Map(Transport transport, Device device, int64_t bytes,
                                      const Patience& patience) const {
  const bool on_host = transport == Transport::kShm;
  auto mapping = std::make_unique<Mapping>(Mapping{device, nullptr, nullptr});
  mapping->stream = std::make_unique<Stream<v1::ShareRequest, v1::ShareResponse>>(
      channel_, &Stub::PrepareAsyncShare, patience);
  v1::ShareRequest request;
  request.set_lease(lease_);
  request.set_kind(on_host ? v1::ShareRequest::SHM : v1::ShareRequest::CUDA_IPC);
  request.set_bytes(bytes);
  v1::ShareResponse response;
  if (!mapping->stream->Write(request) || !mapping->stream->Read(response))
    mapping->stream->Broken();
  mapping->stream->set_patience({Seconds(0), {}});  // The caller's context ends with its call.

  Buffer memory;
  try {
    memory = Open(response, on_host, device, bytes);
  } catch (const Error&) {
    RequireLease(channel_, lease_,
                 patience);  // A server that went away is no fault of the transport.
    throw;
  }
  mapping->region = std::make_shared<wire::Region>(
      wire::Region{response.region(), bytes, std::move(memory), on_host});
  return mapping;
}

Transport Regions::TransportFor(Device device, const Patience& patience) {
  if (const std::lock_guard lock(mutex_); transports_.contains(device)) return transports_[device];
  Transport found = Transport::kGrpc;
  for (const Transport transport : {Transport::kCudaIpc, Transport::kShm}) {
    const bool hopeless = transport == Transport::kCudaIpc && device.is_cpu();
    if (wanted_ != transport && (wanted_ != Transport::kAuto || hopeless)) continue;
    try {
      if (hopeless) Fail(Code::kFailedPrecondition, "the client has no GPU");
      Return(Map(transport, device, kSmallest, patience));
      found = transport;
      break;
    } catch (const Error& error) {
      if (error.reason() == Reason::kLeaseNotFound) {
        Fail(Code::kUnavailable, "the connection to lossd at {} was lost", channel_.address);
      }
      if (!IsAboutTheTransport(error)) throw;
      if (wanted_ == Transport::kAuto) continue;
      if (error.overloaded()) throw;
      Fail(Code::kFailedPrecondition, Reason::kTransportUnusable,
           "transport: {} cannot work: {}; grpc works anywhere", NameOf(transport), error.what());
    }
  }
  const std::lock_guard lock(mutex_);
  return transports_.emplace(device, found).first->second;
}

std::unique_ptr<Mapping> Regions::Borrow(Device device, int64_t bytes, const Patience& patience) {
  const Transport transport = TransportFor(device, patience);
  if (transport == Transport::kGrpc || bytes == 0) return nullptr;
  std::unique_ptr<Mapping> outgrown;
  {
    const std::lock_guard lock(mutex_);
    auto largest = idle_.end();
    for (auto each = idle_.begin(); each != idle_.end(); ++each) {
      if ((*each)->device != device) continue;
      largest = each;
      if ((*each)->region->bytes >= bytes) break;
    }
    if (largest != idle_.end()) {
      outgrown = std::move(*largest);
      idle_.erase(largest);
    }
  }
  if (outgrown && outgrown->region->bytes >= bytes) return outgrown;
  outgrown = nullptr;
  try {
    return Map(transport, device, SizeFor(bytes), patience);
  } catch (const Error& error) {
    if (error.code() != Code::kResourceExhausted || wanted_ != Transport::kAuto) throw;
    return nullptr;
  }
}

void Regions::Return(std::unique_ptr<Mapping> mapping) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(mapping));
  idle_.sort([](const auto& a, const auto& b) { return a->region->bytes < b->region->bytes; });
}

}  // namespace lossd
