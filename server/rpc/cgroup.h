// The limits that a container or a systemd unit puts on this process.
#pragma once

#include <filesystem>
#include <optional>

namespace lossd {

// Each is unset if there is no limit.
struct CgroupLimits {
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> cores;  // the CPU quota, rounded up
  std::optional<int64_t> tasks;  // processes and threads
};

// The tightest limits of this process's cgroup and its ancestors, in cgroup v1 or v2. `root` has
// the folders proc and sys.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& root = "/");

}  // namespace lossd
