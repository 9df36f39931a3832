// The one sequence in which the leader's threads use the group.
#pragma once

#include <condition_variable>

#include "base/mutex.h"
#include "server/shard/group.h"
#include "server/shard/turns.h"

namespace lossd::shard {

// All ranks must make their collectives in the same order. So the leader's threads use the group
// one at a time, in the order that Turns gives. Released ids ride on the next command, or a thread
// of this class sends them by themselves. Owned by the Leader. Thread-safe.
class CommandQueue {
 public:
  // Names a matrix or a step on the other ranks, which free it once this is destroyed.
  class Id {
   public:
    explicit Id(CommandQueue& commands) : commands_(commands), number_(++commands.last_id_) {}
    Id(const Id&) = delete;
    ~Id() { commands_.Release(number_); }
    uint64_t number() const { return number_; }

   private:
    CommandQueue& commands_;
    uint64_t number_;
  };

  explicit CommandQueue(Group& group);
  ~CommandQueue();

  Group& group() const { return group_; }
  Turns& turns() { return turns_; }

  // Sends the command to all followers, and runs this rank's `part` of it inside Votes::Together.
  void ToAll(control::Command command, const std::function<void()>& part);
  // For a transfer with one follower. No vote follows, so `part` must not fail before it has sent
  // or received.
  void ToOne(int rank, const control::Command& command, const std::function<void()>& part);

 private:
  void RunExclusively(Turns::Kind kind, const std::function<void()>& work);
  void SendToAll(control::Command command);
  void Release(uint64_t id);
  // False once the queue is stopping.
  bool WaitForReleases();
  void ReleaseWhenIdle();

  Group& group_;
  Turns turns_;
  std::atomic<uint64_t> last_id_ = 0;
  Mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<uint64_t> released_ ABSL_GUARDED_BY(mutex_);  // the ranks have not been told yet
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread releaser_;
};

}  // namespace lossd::shard
