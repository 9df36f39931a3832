// One rank's end of a sharded server.
#pragma once

#include "server/shard/communicator.h"

namespace lossd::shard {

// The three ways in which ranks interact: commands, votes, and collectives on tensors. The Leader
// or a Follower owns it. Constructing it returns once all ranks have theirs.
struct Group {
  Group(const Options& options, std::vector<Peer> peers)
      : rank(options.rank),
        size(options.size),
        control(options, std::move(peers)),
        votes(options, control),
        communicator(options, control, votes) {}

  const int rank;
  const int size;
  ControlPlane control;
  RankVotes votes;
  RankCommunicator communicator;
};

}  // namespace lossd::shard
