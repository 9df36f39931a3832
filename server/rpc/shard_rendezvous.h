// Where the calls that bring the shards of one step meet.
#pragma once

#include <chrono>
#include <condition_variable>
#include <set>

#include "base/mutex.h"
#include "engine/sequence_group/whole_loss.h"
#include "lossd/error.h"
#include "lossd/v1/service.pb.h"
#include "server/store/tenant.h"

namespace lossd {

inline constexpr double kLongestShardTimeout = 3600;  // seconds

// A group begins with its first shard, and ends when the last has come or when any has failed. A
// failed group is remembered for its timeout, or until all its ranks have been told, so that a late
// rank learns the cause and does not wait. Owned by ServerState. Thread-safe.
class ShardRendezvous {
 public:
  // Waits for the group's other ranks, on the call's own thread and so without holding the device.
  // All of them get the same result or an error.
  std::shared_ptr<const WholeLoss> Meet(Tenant tenant, const v1::Shard& shard,
                                        const std::string& share,
                                        const std::function<bool()>& cancelled);

  // For a call that has failed before it could Meet.
  void Abort(Tenant tenant, const v1::Shard& shard, const Error& error);

 private:
  using Clock = std::chrono::steady_clock;
  using Key = std::pair<Tenant, std::string>;

  // All fields are guarded by mutex_.
  struct Group {
    int64_t size = 0;
    std::map<int64_t, std::string> shares = {};  // by rank
    std::set<int64_t> seen = {};                 // the ranks that have come, even after a failure
    bool complete = false;                       // The last rank is running the formula.
    std::shared_ptr<const WholeLoss> whole = nullptr;
    std::optional<Error> failure = std::nullopt;
    Clock::time_point forget_at = Clock::time_point::max();
  };

  std::shared_ptr<Group> Enter(const Key& key, const v1::Shard& shard)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Keeps an earlier failure.
  void FailGroup(const Key& key, Group& group, const v1::Shard& shard, const Error& error)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunFormula(Group& group, const std::vector<std::string>& shares) ABSL_LOCKS_EXCLUDED(mutex_);
  static std::string Missing(const Group& group);

  Mutex mutex_;
  std::condition_variable_any changed_;
  std::map<Key, std::shared_ptr<Group>> groups_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
