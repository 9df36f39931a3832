// Takes the place of nccl.cc in a build that has no CUDA backend or found no nccl.h.

#include "base/fail.h"
#include "server/shard/collectives.h"

namespace lossd::shard {

std::unique_ptr<Collectives> OpenNccl(const Options& options, void* /*stream*/,
                                      const Exchange& /*exchange*/) {
  Fail(Code::kFailedPrecondition,
       "--device: got {} as a rank, want CPU ranks, as this lossd was built without NCCL; install "
       "nvidia-nccl-cu13 and build it again with CUDA 13",
       options.device.name());
}

}  // namespace lossd::shard
