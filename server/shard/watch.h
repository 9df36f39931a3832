// Notices that a rank has died or hangs.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "kernels/backend.h"
#include "server/shard/rendezvous.h"

namespace lossd::shard {

// Exchanges heartbeats on a thread of its own, and times the collectives. Thread-safe.
class Watch {
 public:
  static constexpr int kUnknownRank = -1;

  // `members` must outlive it.
  Watch(const std::vector<Member>& members, const Options& options);
  ~Watch();

  // Ends the group: cuts all links and calls `on_lost`. Only the first cause counts.
  void Lose(int rank, const std::string& cause);
  // The leader's way to end the group without a fault.
  void Dismiss();
  // Also called on a loss, until it is replaced.
  void SetListener(std::function<void()> listener);

  bool dismissed() const { return dismissed_; }
  // Says why the group has ended, if it has.
  std::optional<std::string> failure() const;
  bool Healthy(int rank) const;

  // A call into NCCL or Gloo must end by then. The maximum says that none is running.
  void SetDeadline(Clock::time_point deadline) { deadline_ = deadline; }
  // A collective that the device has yet to finish.
  void Expect(std::shared_ptr<const Event> event);

 private:
  void Loop();
  void Listen(std::vector<Clock::time_point>& due);
  bool CollectiveIsLate();

  const std::vector<Member>& members_;
  const double timeout_seconds_;
  const std::function<void()> on_lost_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();
  std::atomic<bool> dismissed_ = false;
  std::atomic<bool> ended_ = false;

  mutable std::mutex mutex_;
  std::function<void()> listener_;                     // guarded by mutex_
  std::optional<std::string> failure_;                 // guarded by mutex_
  int lost_rank_ = kUnknownRank;                       // guarded by mutex_
  std::deque<std::shared_ptr<const Event>> expected_;  // guarded by mutex_
  Clock::time_point first_due_;                        // guarded by mutex_
  std::thread thread_;
};

}  // namespace lossd::shard
