// One rank's TCP links to its peers, and what happens when one fails.
#pragma once

#include "ranks.pb.h"
#include "server/shard/watchdog.h"

namespace lossd::shard {

// Marks an exception that every rank has, or will get without this rank's help. RankVotes::Together
// lets it pass, where it would report any other to the peers.
struct Propagated {};

template <class Base>
struct PropagatedAs : Base, Propagated {
  using Base::Base;
};

// Carries the leader's commands, and owns the links and their Watchdog. Once the group has ended,
// every call that uses a link throws kUnavailable. Owned by the Group. For one thread at a time,
// except for `peers` and `watchdog`.
class ControlPlane {
 public:
  ControlPlane(const Options& options, std::vector<Peer> peers)
      : peers_(std::move(peers)), watchdog_(peers_, options) {}

  const std::vector<Peer>& peers() const { return peers_; }
  Watchdog& watchdog() { return watchdog_; }

  // For the leader.
  void SendCommand(int rank, const control::Command& command);
  // For a follower. False if none came by the deadline.
  bool ReceiveCommand(control::Command& command, Clock::time_point deadline);

  // Runs `call`, which communicates with `rank`. If it throws, the ranks are out of step, so this
  // ends the group.
  void RunOrAbort(int rank, const std::function<void()>& call);

 private:
  const std::vector<Peer> peers_;
  Watchdog watchdog_;
};

}  // namespace lossd::shard
