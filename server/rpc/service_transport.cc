// The streams that other calls lean on: leases, lanes and shared memory.

#include <spdlog/spdlog.h>

#include "server/rpc/service.h"

namespace lossd {
namespace {

using LaneStream = ServerStream<v1::LaneResponse, v1::LaneRequest>;

constexpr int kProofBytes = 16;

// Looks the transfer up for each chunk, so that a silent lane does not keep its memory.
void ReceiveLane(ServerCall& call, LaneStream& stream, const Lease& lease, uint64_t id) {
  for (v1::LaneRequest message; stream.Read(&message);) {
    const std::shared_ptr<Transfer> transfer = lease.transfers.Find(id);
    if (!transfer) return;
    try {
      RefuseMalformed(message);
      transfer->incoming->Put(message.chunk(), call.mover);
    } catch (const Error& error) {
      return transfer->incoming->Abort(error);
    }
  }
  if (const auto transfer = lease.transfers.Find(id); transfer && call.cancelled()) {
    transfer->incoming->Abort(Error(Code::kUnavailable, "lane: its connection was lost"));
  }
}

void SendLane(ServerCall& call, LaneStream& stream, wire::Outgoing& outgoing) {
  try {
    for (v1::LaneResponse message; outgoing.Next(call.mover, *message.mutable_chunk());
         outgoing.Sent()) {
      if (!stream.Write(message)) Fail(Code::kUnavailable, "lane: its connection was lost");
    }
  } catch (const Error& error) {
    outgoing.Abort(error);
  }
}

Buffer Exported(Backend& backend, int64_t bytes, std::string& handle) {
  try {
    return backend.Export(bytes, handle);
  } catch (const OutOfMemory&) {
    backend.Trim();
    return backend.Export(bytes, handle);
  }
}

// Takes a thing off its shelf when the scope ends.
template <class T>
auto Shelved(Shelf<T>& shelf, uint64_t id) {
  const auto take = [id](Shelf<T>* from) { from->Take(id); };
  return std::unique_ptr<Shelf<T>, decltype(take)>(&shelf, take);
}

}  // namespace

grpc::Status Service::Lease(Rpc* rpc, ServerStream<v1::LeaseResponse, v1::LeaseRequest>* stream) {
  const auto body = [&](ServerCall& call) {
    const auto lease =
        std::make_shared<lossd::Lease>(call.tenant, admission_.Lease(call.tenant), cache_);
    v1::LeaseResponse response;
    response.set_lease(leases_.Open(lease));
    spdlog::info("{} connected", call.record.peer);
    call.Linger();
    stream->Write(response);
    for (v1::LeaseRequest request; stream->Read(&request);) {
      lease->steps.Take(request.release_step());
      lease->sums.Take(request.release_accumulator());
      cache_.MakeRoom(0);
      worker_.NoteFreed();
    }
    leases_.Close(response.lease());
    spdlog::info("{} left", call.record.peer);
  };
  return Handle("Lease", *rpc, body, /*quiet=*/true);
}

grpc::Status Service::Lane(Rpc* rpc, LaneStream* stream) {
  const auto body = [&](ServerCall& call) {
    const auto begin = call.ReadBegin(*stream);
    const auto lease = leases_.Find(call.tenant, begin.lease());
    std::shared_ptr<Transfer> transfer = lease->transfers.Find(begin.transfer());
    call.Linger();  // The call that it serves counts.
    if (!transfer) return;
    if (transfer->outgoing) return SendLane(call, *stream, *transfer->outgoing);
    transfer = nullptr;
    ReceiveLane(call, *stream, *lease, begin.transfer());
  };
  return Handle("Lane", *rpc, body, /*quiet=*/true);
}

grpc::Status Service::Share(Rpc* rpc, ServerStream<v1::ShareResponse, v1::ShareRequest>* stream) {
  const auto body = [&](ServerCall& call) {
    call.Linger();  // A probe that fails is no fault of the service.
    v1::ShareRequest request;
    if (!stream->Read(&request) || !request.has_kind())
      Refuse("kind: got none, want SHM or CUDA_IPC");
    RefuseMalformed(request);
    const auto lease = leases_.Find(call.tenant, request.lease());
    const bool on_host = request.kind() == v1::ShareRequest::SHM;
    const int64_t bytes = request.bytes();
    if (bytes < kProofBytes) Refuse("bytes: got {}, want at least {}", bytes, kProofBytes);
    call.RequireSameHost();
    if (lease->regions.size() >= admission_.limits().queue) {
      Fail(Code::kResourceExhausted,
           "--max-queue: this lease shares {} regions, which is the limit",
           admission_.limits().queue);
    }
    const Charge charge = admission_.LastingBytes(call.tenant, bytes);

    v1::ShareResponse response;
    wire::Descriptor file = on_host ? wire::NewSharedFile(bytes) : wire::Descriptor();
    const auto region = std::make_shared<wire::Region>(
        wire::Region{0, bytes,
                     on_host ? wire::MapSharedFile(file, bytes, call.backend())
                             : Exported(call.backend(), bytes, *response.mutable_handle()),
                     on_host});
    // It may have held another tenant's tensors.
    if (!on_host) call.backend().Zero(region->data(), bytes);
    response.set_proof(wire::RandomText(kProofBytes));
    call.backend().Upload(region->data(), response.proof().data(), std::ssize(response.proof()));
    call.backend().Synchronize();
    response.set_region(region->id = lease->regions.Add(region));
    const auto shelved = Shelved(lease->regions, region->id);
    if (on_host) {
      const wire::Handover handover(socket_folder_);
      response.set_handle(handover.address());
      ServerCall::Write(*stream, response);
      handover.Give(file, response.proof(), [&] { return call.cancelled(); });
      file = {};
    } else {
      ServerCall::Write(*stream, response);
    }
    if (stream->Read(&request)) Refuse("Share: got a second request, want one");
  };
  return Handle("Share", *rpc, body, /*quiet=*/true);
}

}  // namespace lossd
