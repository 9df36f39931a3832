#include "server/rpc/capacity.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>

#include "kernels/cpu/backend.h"
#include "lossd/options.h"
#include "server/rpc/cgroup.h"
#include "server/telemetry/process.h"

namespace lossd {
namespace {

// A thread takes two of the 65,530 memory mappings that Linux allows a process by default.
constexpr int64_t kMostThreads = 24'576;
constexpr int64_t kMostSpareFiles = 1024;
// Its lease, a shared region, a call, and a lane.
constexpr int64_t kStreamsOfAClient = 4;

}  // namespace

Capacity MeasureCapacity() {
  const CgroupLimits cgroup = ReadCgroupLimits();
  const int64_t threads =
      std::min({kMostThreads, cgroup.tasks.value_or(INT64_MAX), SoftLimit(RLIMIT_NPROC)});
  // OpenMP ends the process if it cannot start a thread, so a quarter is left to it and the rest.
  // Calls' threads also poll and answer unary calls, so streams get only two thirds of those.
  const int64_t streams = threads / 2;
  const int64_t by_files = (ConnectionDescriptorEnd() - OpenFiles()) / ClientOptions().connections;
  const int64_t by_threads = streams / kStreamsOfAClient;
  return {.host_bytes = std::min(OpenBackend({})->info().memory_bytes,
                                 cgroup.memory_bytes.value_or(INT64_MAX)),
          .threads = threads / 4 * 3,
          .streams = streams,
          .clients = std::max<int64_t>(std::min(by_files, by_threads), 1),
          .clients_bound =
              by_files < by_threads ? "open files (ulimit -n)" : "threads (ulimit -u, pids.max)"};
}

int64_t ConnectionDescriptorEnd() {
  const int64_t limit = SoftLimit(RLIMIT_NOFILE);
  return limit - std::min(limit / 4, kMostSpareFiles);
}

void FitProcessToSystem() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
  const std::optional<int64_t> cores = ReadCgroupLimits().cores;
  if (cores && std::getenv("OMP_NUM_THREADS") == nullptr) cpu::LimitThreads(*cores);
}

}  // namespace lossd
