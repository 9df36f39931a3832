// Notices that a rank has died or hangs.
#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "kernels/backend.h"
#include "server/shard/rendezvous.h"

namespace lossd::shard {

// Exchanges heartbeats on a thread of its own, and times the collectives. The group is in one of
// these states:
//   running        heartbeats arrive, and collectives finish in time
//   shutting down  the leader has called Shutdown, so a closed link is no fault
//   ended          for good. `failure` says why, and the control links are closed
// Owned by the ControlPlane. Thread-safe.
class Watchdog {
 public:
  static constexpr int kUnknownRank = -1;

  // `peers` must outlive it.
  Watchdog(const std::vector<Peer>& peers, const Options& options);
  ~Watchdog();

  // Ends the group, because of `rank`. Unless it was shutting down, calls the listener and
  // Options::on_lost. Only the first call counts.
  void Abort(int rank, const std::string& cause);
  // The leader's way to end the group without a fault.
  void Shutdown();
  // The listener is called when a rank is lost, or at once if one has been.
  void SetListener(std::function<void()> listener);

  bool shutting_down() const { return shutting_down_; }
  // Says why the group has ended, if it has.
  std::optional<std::string> failure() const;
  bool Healthy(int rank) const;

  // The current call into NCCL or Gloo must return by then. time_point::max() means that there is
  // none.
  void SetDeadline(Clock::time_point deadline) { deadline_ = deadline; }
  // Times a collective that has been enqueued on the device. `event` lies behind it.
  void Expect(std::shared_ptr<const Event> event);

 private:
  void Loop();
  void Listen(std::vector<Clock::time_point>& due);
  bool CollectiveIsLate();

  const std::vector<Peer>& peers_;
  const double timeout_seconds_;
  const std::function<void()> on_lost_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();
  std::atomic<bool> shutting_down_ = false;
  std::atomic<bool> ended_ = false;

  mutable Mutex mutex_;
  std::function<void()> listener_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> failure_ ABSL_GUARDED_BY(mutex_);
  int lost_rank_ ABSL_GUARDED_BY(mutex_) = kUnknownRank;
  std::deque<std::shared_ptr<const Event>> expected_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point first_due_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace lossd::shard
