#include "server/telemetry/process.h"

#include <algorithm>
#include <filesystem>

#include "server/telemetry/families.h"

namespace lossd {
namespace {

int64_t EntriesOf(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

}  // namespace

int64_t SoftLimit(decltype(RLIMIT_NOFILE) resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
}

int64_t OpenFiles() { return EntriesOf("/proc/self/fd") - 1; }  // less the listing's own

void CollectProcess(Families& out) {
  out.Gauge("lossd_open_files_limit", "The most file descriptors.", SoftLimit(RLIMIT_NOFILE));
  out.Gauge("lossd_open_files", "File descriptors, one for each connection.", OpenFiles());
  out.Gauge("lossd_threads", "Threads, one for each open stream.", EntriesOf("/proc/self/task"));
}

}  // namespace lossd
