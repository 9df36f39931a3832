#include "client/cpp/regions.h"

#include <bit>

#include "wire/copier.h"

namespace lossd {
namespace {

constexpr int64_t kSmallest = 2 << 20;
constexpr int kMostHandovers = 3;

// Mapping is slow, so sizes come in steps of at most an eighth.
int64_t SizeFor(int64_t bytes) {
  return RoundUp(bytes, std::max<int64_t>(kSmallest, std::bit_floor<uint64_t>(bytes) / 8));
}

// Whether another transport might work where this one failed.
bool IsTransportFailure(const Error& error) {
  return error.code() == Code::kFailedPrecondition || error.code() == Code::kPermissionDenied ||
         error.code() == Code::kResourceExhausted || error.code() == Code::kInternal;
}

Buffer Open(const v1::ShareResponse& response, bool on_host, Device device, int64_t bytes) {
  wire::Copier copier(device);
  Buffer memory =
      on_host ? wire::MapSharedFile(wire::Handover::Take(response.handle(), response.proof()),
                                    bytes, copier.backend())
              : copier.backend().Import(response.handle());
  std::string start(response.proof().size(), '\0');
  copier.backend().Copy(start.data(), memory->data(), std::ssize(start));
  copier.backend().Synchronize();
  if (start != response.proof()) {
    Fail(Code::kFailedPrecondition, "the memory that was opened is not the server's");
  }
  return memory;
}

// Throws if the server or the lease is gone. A Lane call without a transfer checks just that.
void RequireLease(const Channel& channel, const std::string& lease, const Deadline& deadline) {
  Stream<v1::LaneRequest, v1::LaneResponse> lane(channel, &Stub::PrepareAsyncLane, deadline);
  v1::LaneRequest request;
  request.mutable_begin()->set_lease(lease);
  lane.Write(request);
  lane.Finish();
}

// Returns once the server has freed the region, so that its successor can have the room.
void Unmap(std::unique_ptr<Mapping> mapping, const Deadline& deadline) {
  mapping->region = nullptr;
  mapping->stream->set_deadline(deadline);
  if (!mapping->stream->Close()) return;
  mapping->stream->Finish();
}

}  // namespace

std::unique_ptr<Mapping> Regions::Map(Transport transport, Device device, int64_t bytes,
                                      const Deadline& deadline) const {
  for (int tries = 0; tries < kMostHandovers; ++tries) {
    if (auto mapping = TryToMap(transport, device, bytes, deadline)) return mapping;
  }
  Fail(Code::kFailedPrecondition, "passing shared memory was broken off {} times", kMostHandovers);
}

std::unique_ptr<Mapping> Regions::TryToMap(Transport transport, Device device, int64_t bytes,
                                           const Deadline& deadline) const {
  const bool on_host = transport == Transport::kShm;
  auto mapping = std::make_unique<Mapping>(Mapping{device, nullptr, nullptr});
  mapping->stream = std::make_unique<Stream<v1::ShareRequest, v1::ShareResponse>>(
      channel_, &Stub::PrepareAsyncShare, deadline);
  v1::ShareRequest request;
  request.set_lease(lease_);
  request.set_kind(on_host ? v1::ShareRequest::SHM : v1::ShareRequest::CUDA_IPC);
  request.set_bytes(bytes);
  v1::ShareResponse response;
  if (!mapping->stream->Write(request) || !mapping->stream->Read(response))
    mapping->stream->FailIncomplete();
  mapping->stream->set_deadline({Seconds(0), {}});  // The caller's context ends with its call.

  Buffer memory;
  try {
    memory = Open(response, on_host, device, bytes);
  } catch (const Error& error) {
    // A server that went away is no fault of the transport.
    RequireLease(channel_, lease_, deadline);
    if (error.code() == Code::kUnavailable) return nullptr;
    throw;
  }
  mapping->region = std::make_shared<wire::Region>(
      wire::Region{response.region(), bytes, std::move(memory), on_host});
  return mapping;
}

Transport Regions::TransportFor(Device device, const Deadline& deadline) {
  if (const MutexLock lock(mutex_); transports_.contains(device)) return transports_[device];
  Transport found = Transport::kGrpc;
  for (const Transport transport : {Transport::kCudaIpc, Transport::kShm}) {
    const bool no_gpu = transport == Transport::kCudaIpc && device.is_cpu();
    if (wanted_ != transport && (wanted_ != Transport::kAuto || no_gpu)) continue;
    try {
      if (no_gpu) Fail(Code::kFailedPrecondition, "the client has no GPU");
      Return(Map(transport, device, kSmallest, deadline));
      found = transport;
      break;
    } catch (const Error& error) {
      if (error.reason() == Reason::kLeaseNotFound) {
        Fail(Code::kUnavailable, "the connection to lossd at {} was lost", channel_.address);
      }
      if (!IsTransportFailure(error)) throw;
      if (wanted_ == Transport::kAuto) continue;
      if (error.overloaded()) throw;
      Fail(Code::kFailedPrecondition, Reason::kTransportUnusable,
           "transport: {} cannot work: {}; grpc works anywhere", NameOf(transport), error.what());
    }
  }
  const MutexLock lock(mutex_);
  return transports_.emplace(device, found).first->second;
}

std::unique_ptr<Mapping> Regions::Borrow(Device device, int64_t bytes, const Deadline& deadline) {
  const Transport transport = TransportFor(device, deadline);
  if (transport == Transport::kGrpc || bytes == 0) return nullptr;
  std::unique_ptr<Mapping> outgrown;
  {
    const MutexLock lock(mutex_);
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
  try {
    if (outgrown) Unmap(std::move(outgrown), deadline);
    return Map(transport, device, SizeFor(bytes), deadline);
  } catch (const Error& error) {
    if (!IsTransportFailure(error) || wanted_ != Transport::kAuto) throw;
    return nullptr;
  }
}

void Regions::Return(std::unique_ptr<Mapping> mapping) {
  const MutexLock lock(mutex_);
  idle_.push_back(std::move(mapping));
  idle_.sort([](const auto& a, const auto& b) { return a->region->bytes < b->region->bytes; });
}

}  // namespace lossd
