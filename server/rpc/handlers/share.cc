// The Share call.

#include <absl/cleanup/cleanup.h>

#include "server/rpc/handlers/handlers.h"

namespace lossd {
namespace {

constexpr int kProofBytes = 16;

// Makes a region of host or GPU memory, and lets a client on this host map it. The region is in the
// lease, for other calls to use, until the client ends this stream.
class ShareHandler {
 public:
  ShareHandler(ServerCall& call, ShareStream& stream) : call_(call), stream_(stream) {}

  void Run() {
    // Before any refusal: clients probe with this call, and a failed probe is no failed request.
    call_.MarkLongLived();
    const std::shared_ptr<Lease> lease = ReadRequest();
    const Charge charge = call_.server.admission.SharedBytes(call_.tenant, request_.bytes());
    const std::shared_ptr<wire::Region> region = MakeRegion();
    response_.set_region(region->id = lease->regions.Add(region));
    const absl::Cleanup unregister = [&] { lease->regions.Take(region->id); };
    if (region->on_host) {
      const wire::Handover handover(call_.server.socket_folder);
      response_.set_handle(handover.address());
      ServerCall::Write(stream_, response_);
      handover.Give(file_, response_.proof(), [&] { return call_.cancelled(); });
      file_ = {};
    } else {
      ServerCall::Write(stream_, response_);
    }
    // Blocks until the client ends the stream.
    if (stream_.Read(&request_)) Refuse("Share: got a second request, want one");
  }

 private:
  // Checks the request, and returns its lease.
  std::shared_ptr<Lease> ReadRequest() {
    if (!stream_.Read(&request_) || !request_.has_kind()) {
      Refuse("kind: got none, want SHM or CUDA_IPC");
    }
    RefuseMalformed(request_);
    std::shared_ptr<Lease> lease = call_.server.leases.Find(call_.tenant, request_.lease());
    if (request_.bytes() < kProofBytes) {
      Refuse("bytes: got {}, want at least {}", request_.bytes(), kProofBytes);
    }
    call_.RequireSameHost();
    if (const int64_t most = call_.server.admission.limits().queue; lease->regions.size() >= most) {
      Fail(Code::kResourceExhausted,
           "--max-queue: this lease shares {} regions, which is the limit", most);
    }
    return lease;
  }

  // The region starts with a random proof, by which the client knows that it mapped this memory.
  std::shared_ptr<wire::Region> MakeRegion() {
    Backend& backend = call_.backend();
    const bool on_host = request_.kind() == v1::ShareRequest::SHM;
    const int64_t bytes = request_.bytes();
    if (on_host) file_ = wire::NewSharedFile(bytes);
    auto region = std::make_shared<wire::Region>(wire::Region{
        0, bytes, on_host ? wire::MapSharedFile(file_, bytes, backend) : ExportGpuMemory(),
        on_host});
    // GPU memory may still hold another tenant's tensors.
    if (!on_host) backend.Zero(region->data(), bytes);
    response_.set_proof(wire::RandomText(kProofBytes));
    backend.Upload(region->data(), response_.proof().data(), std::ssize(response_.proof()));
    backend.Synchronize();
    return region;
  }

  Buffer ExportGpuMemory() {
    Backend& backend = call_.backend();
    try {
      return backend.Export(request_.bytes(), *response_.mutable_handle());
    } catch (const OutOfMemory&) {
      backend
          .Trim();  // Exported memory cannot come from the pool, which may hold all that is free.
      return backend.Export(request_.bytes(), *response_.mutable_handle());
    }
  }

  ServerCall& call_;
  ShareStream& stream_;
  v1::ShareRequest request_;
  v1::ShareResponse response_;
  wire::Descriptor file_;  // of a host region, until the client has it
};

}  // namespace

void ServeShare(ServerCall& call, ShareStream& stream) { ShareHandler(call, stream).Run(); }

}  // namespace lossd
