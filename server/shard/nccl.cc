// NCCL, loaded at run time and only to shard, so that it is the copy that PyTorch has installed.
// nccl.h gives the types of its functions.

#include <dlfcn.h>
#include <nccl.h>

#include "base/fail.h"
#include "server/shard/collectives.h"
#include "server/shard/nccl_library.h"

namespace lossd::shard {
namespace {

void* NcclSymbol(const char* name) {
  static void* const library = LoadNccl(NcclCandidates());
  void* function = dlsym(library, name);
  if (function == nullptr) Fail(Code::kFailedPrecondition, "NCCL lacks {}", name);
  return function;
}

#define LOSSD_NCCL_FUNCTION(name) reinterpret_cast<decltype(&(name))>(NcclSymbol(#name))

void CheckNccl(ncclResult_t status, const char* name) {
  if (status == ncclSuccess) return;
  Fail(Code::kUnavailable, "{} failed: {}: {}", name,
       LOSSD_NCCL_FUNCTION(ncclGetErrorString)(status),
       LOSSD_NCCL_FUNCTION(ncclGetLastError)(nullptr));
}

#define LOSSD_NCCL(name, ...) CheckNccl(LOSSD_NCCL_FUNCTION(name)(__VA_ARGS__), #name)

// The communicator is never destroyed or aborted. Either can block, and an abort would let the
// stream go on with half a sum. The process ends instead.
class Nccl : public Collectives {
 public:
  Nccl(const Options& options, cudaStream_t stream, const Exchange& exchange) : stream_(stream) {
    setenv("NCCL_RAS_ENABLE", "0", /*overwrite=*/0);  // It would listen on a fixed port.
    setenv("NCCL_COMM_BLOCKING", "1", /*overwrite=*/1);
    CaptureNcclLog(options.rank);
    ncclUniqueId id{};
    if (options.rank == 0) LOSSD_NCCL(ncclGetUniqueId, &id);
    exchange({id.internal, sizeof id.internal}).front().copy(id.internal, sizeof id.internal);
    LOSSD_NCCL(ncclCommInitRank, &comm_, options.size, id, options.rank);
  }

  void Broadcast(void* data, int64_t bytes) override {
    LOSSD_NCCL(ncclBroadcast, data, data, bytes, ncclUint8, 0, comm_, stream_);
  }
  void AllGather(void* own, void* all, int64_t bytes_each) override {
    LOSSD_NCCL(ncclAllGather, own, all, bytes_each, ncclUint8, comm_, stream_);
  }
  void Sum(std::span<float> numbers) override {
    LOSSD_NCCL(ncclReduce, numbers.data(), numbers.data(), numbers.size(), ncclFloat32, ncclSum, 0,
               comm_, stream_);
  }
  void Send(void* data, int64_t bytes, int to) override {
    LOSSD_NCCL(ncclSend, data, bytes, ncclUint8, to, comm_, stream_);
  }
  void Receive(void* data, int64_t bytes, int from) override {
    LOSSD_NCCL(ncclRecv, data, bytes, ncclUint8, from, comm_, stream_);
  }

 private:
  cudaStream_t stream_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

std::unique_ptr<Collectives> OpenNccl(const Options& options, void* stream,
                                      const Exchange& exchange) {
  return std::make_unique<Nccl>(options, static_cast<cudaStream_t>(stream), exchange);
}

}  // namespace lossd::shard
