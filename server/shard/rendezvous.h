// How ranks find each other, and prove that they belong together.
#pragma once

#include <vector>

#include "server/shard/link.h"

namespace lossd::shard {

// Another rank, and the links to it. The leader has a Peer for each follower, and a follower has
// one for the leader.
struct Peer {
  int rank = 0;
  std::string device = {};
  Link control = Link();  // for commands and votes
  Link heartbeat = Link();
};

// For rank 0. Returns the others in order, once all have come. Strangers are logged and dropped.
std::vector<Peer> Admit(const Link& listener, const Options& options);

// For the others. Tries until rank 0 listens, and returns it once all have come.
std::vector<Peer> Join(const Options& options);

// 32 bytes that nobody can guess.
std::string RandomBytes();

}  // namespace lossd::shard
