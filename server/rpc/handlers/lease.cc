// The Lease call.

#include <spdlog/spdlog.h>

#include "server/rpc/handlers/handlers.h"

namespace lossd {
namespace {

// Keeps a lease open for as long as the client keeps this stream, and frees the steps and sums that
// the client releases through it.
class LeaseHandler {
 public:
  LeaseHandler(ServerCall& call, LeaseStream& stream)
      : call_(call),
        stream_(stream),
        lease_(std::make_shared<Lease>(call.tenant, call.server.admission.Lease(call.tenant),
                                       call.server.cache)),
        id_(call.server.leases.Open(lease_)) {}
  LeaseHandler(const LeaseHandler&) = delete;
  ~LeaseHandler() { call_.server.leases.Close(id_); }

  void Run() {
    spdlog::info("{} connected", call_.record.peer);
    call_.MarkLongLived();
    v1::LeaseResponse response;
    response.set_lease(id_);
    stream_.Write(response);
    for (v1::LeaseRequest request; stream_.Read(&request);) {
      lease_->steps.Take(request.release_step());
      lease_->sums.Take(request.release_accumulator());
      call_.server.Reclaim();
    }
  }

 private:
  ServerCall& call_;
  LeaseStream& stream_;
  const std::shared_ptr<Lease> lease_;
  const std::string id_;
};

}  // namespace

void ServeLease(ServerCall& call, LeaseStream& stream) {
  call.server.leases.RefuseIfDraining();
  LeaseHandler(call, stream).Run();
  spdlog::info("{} left", call.record.peer);
}

}  // namespace lossd
