// This host's part in a sharded server.
#pragma once

#include <optional>

#include "base/mutex.h"
#include "server/shard/leader.h"
#include "server/shard/processes.h"

namespace lossd {

struct GroupFlags {
  std::optional<int> rank;
  std::optional<int> world_size;
  std::string rendezvous;
  std::string secret_file;
  double join_seconds = shard::Options().join_seconds;
  double timeout_seconds = shard::Options().timeout_seconds;
};

// Reads one device, or several with commas between them.
std::vector<Device> ParseDevices(const std::string& text);

inline bool Shards(const GroupFlags& flags, const std::vector<Device>& devices) {
  return devices.size() > 1 || flags.rank || flags.world_size || !flags.rendezvous.empty();
}

// Makes this process the rank of the first device, and starts a process for each other device. If a
// rank is lost, it ends them all, and this process too. `lossd serve` owns it until it exits.
class Host {
 public:
  // `passed_on` are flags for those processes. `allocator` serves Follow, and may be null. SIGINT
  // and SIGTERM must be blocked.
  Host(const GroupFlags& flags, const std::vector<Device>& devices,
       const std::vector<std::string>& passed_on, Allocator* allocator);

  bool leads() const { return options_.rank == 0; }
  // Returns once the group has formed.
  shard::Leader& Lead();
  [[noreturn]] void Follow(double drain_seconds);

  // Shuts the group down cleanly if the status is 0. Skips destructors, which could wait for a lost
  // rank.
  [[noreturn]] void Exit(int status);

 private:
  shard::Options options_;
  shard::Link listener_;
  Mutex mutex_;  // Exit never releases it, so that only one thread ends the process.
  shard::Processes processes_ ABSL_GUARDED_BY(mutex_);
  std::optional<shard::Leader> leader_;
  std::atomic<bool> lost_ = false;
};

}  // namespace lossd
