#include "server/shard/command_queue.h"

#include <absl/cleanup/cleanup.h>

#include "lossd/error.h"

namespace lossd::shard {

CommandQueue::CommandQueue(Group& group)
    : group_(group), releaser_([this] { ReleaseWhenIdle(); }) {}

CommandQueue::~CommandQueue() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  releaser_.join();
}

void CommandQueue::RunExclusively(Turns::Kind kind, const std::function<void()>& work) {
  const auto check = [this] {
    if (const auto failure = group_.control.watchdog().failure()) {
      throw Error(Code::kUnavailable, *failure);
    }
  };
  // It polls for a failure, as the thread ahead may wait for a lost rank for ever.
  turns_.Begin(kind, check);
  const absl::Cleanup end = [this] { turns_.End(); };
  check();
  work();
}

void CommandQueue::SendToAll(control::Command command) {
  {
    const MutexLock lock(mutex_);
    command.mutable_release()->Assign(released_.begin(), released_.end());
    released_.clear();
  }
  for (const Peer& peer : group_.control.peers()) group_.control.SendCommand(peer.rank, command);
}

void CommandQueue::ToAll(control::Command command, const std::function<void()>& part) {
  const bool pass = command.has_forward() || command.has_backward();
  RunExclusively(pass ? Turns::Kind::kPass : Turns::Kind::kBrief, [&] {
    SendToAll(std::move(command));
    group_.votes.Together(part);
  });
}

void CommandQueue::ToOne(int rank, const control::Command& command,
                         const std::function<void()>& part) {
  RunExclusively(Turns::Kind::kBrief, [&] {
    group_.control.SendCommand(rank, command);
    part();
  });
}

void CommandQueue::Release(uint64_t id) {
  const MutexLock lock(mutex_);
  released_.push_back(id);
  changed_.notify_all();
}

bool CommandQueue::WaitForReleases() {
  const MutexLock lock(mutex_);
  while (!stopping_ && released_.empty()) changed_.wait(mutex_);
  return !stopping_;
}

void CommandQueue::ReleaseWhenIdle() {
  while (WaitForReleases()) {
    try {
      RunExclusively(Turns::Kind::kBrief, [this] { SendToAll({}); });
    } catch (const Error&) {
      return;  // The group is lost, and its memory with it.
    }
  }
}

}  // namespace lossd::shard
