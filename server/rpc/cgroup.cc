#include "server/rpc/cgroup.h"

#include <fstream>
#include <string>

namespace lossd {
namespace {

// The number at this place in the file. No limit is written as "max" or -1, or has no file.
std::optional<int64_t> LimitIn(const std::filesystem::path& path, int place = 0) {
  std::ifstream file(path);
  int64_t value = 0;
  for (int i = 0; i <= place; ++i) file >> value;
  return file && value > 0 ? std::optional(value) : std::nullopt;
}

void Tighten(std::optional<int64_t>& limit, std::optional<int64_t> other) {
  if (other && (!limit || *other < *limit)) limit = other;
}

std::optional<int64_t> CoresOf(std::optional<int64_t> quota, std::optional<int64_t> period) {
  return quota && period ? std::optional((*quota - 1) / *period + 1) : std::nullopt;
}

void TightenBy(const std::filesystem::path& folder, CgroupLimits& limits) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    Tighten(limits.memory_bytes, LimitIn(folder / name));
  }
  Tighten(limits.cores, CoresOf(LimitIn(folder / "cpu.max"), LimitIn(folder / "cpu.max", 1)));
  Tighten(limits.cores,
          CoresOf(LimitIn(folder / "cpu.cfs_quota_us"), LimitIn(folder / "cpu.cfs_period_us")));
  Tighten(limits.tasks, LimitIn(folder / "pids.max"));
}

}  // namespace

CgroupLimits ReadCgroupLimits(const std::filesystem::path& root) {
  CgroupLimits limits;
  // Lines of ID:CONTROLLERS:PATH. v2 names no controllers, and v1 has a mount under their names.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    // A container may have its own cgroup at the top of the mount, whatever PATH says.
    std::filesystem::path folder = root / "sys/fs/cgroup" / controllers;
    TightenBy(folder, limits);
    for (const auto& part : std::filesystem::path(path).relative_path()) {
      TightenBy(folder /= part, limits);
    }
  }
  return limits;
}

}  // namespace lossd
