// The collectives that move tensors between a server's ranks.
#pragma once

#include <map>

#include "base/mutex.h"
#include "kernels/communicator.h"
#include "server/shard/collectives.h"
#include "server/shard/votes.h"

namespace lossd::shard {

// Runs NCCL or Gloo on a device stream of its own, behind the caller's work so far, and has the
// Watchdog time each collective. A collective cannot be aborted, so it starts only when all ranks
// are sure to take part. It is pending, and keeps its buffer, until Join. Owned by the Group. For
// one thread at a time, except for `traffic`.
class RankCommunicator : public Communicator {
 public:
  struct Traffic {
    int64_t calls = 0;
    int64_t bytes = 0;
  };

  // All ranks construct it together. It returns once they are connected.
  RankCommunicator(const Options& options, ControlPlane& control, RankVotes& votes);

  int count() const override { return size_; }
  // By the collective's name.
  std::map<std::string, Traffic> traffic() const;

  // The first two begin with a barrier.
  Buffer Gather(Backend& backend, const Buffer& own, int64_t bytes) override;
  void Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) override;
  void Join(Backend& backend) override;

  // These have no barrier. So nothing may fail between the last barrier, or the command, and them.
  // `owner` holds the bytes.
  std::shared_ptr<const Event> Broadcast(Backend& backend, const Buffer& owner,
                                         std::span<char> bytes);
  void Send(Backend& backend, const Buffer& owner, std::span<char> bytes, int to);
  void Receive(Backend& backend, const Buffer& owner, std::span<char> bytes, int from);

 private:
  std::shared_ptr<const Event> Start(const char* name, Backend& backend, const Buffer& owner,
                                     int64_t bytes, const std::function<void()>& call);
  // After a failed vote, waits for the pending collectives, so that their buffers can be freed.
  // They do finish, as all ranks started each.
  void Drain();

  const int size_;
  const double timeout_seconds_;
  ControlPlane& control_;
  RankVotes& votes_;
  const Placement side_;
  std::unique_ptr<Collectives> collectives_;
  std::shared_ptr<const Event> last_;  // behind the pending collectives
  std::vector<Buffer> in_use_;         // by the pending collectives

  mutable Mutex mutex_;
  std::map<std::string, Traffic> traffic_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd::shard
