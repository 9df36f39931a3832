// How ranks find each other, and prove that they belong together.
#pragma once

#include <vector>

#include "server/shard/link.h"

namespace lossd::shard {

// Another rank. The leader knows all others, and they only the leader.
struct Member {
  int rank = 0;
  std::string device = {};
  Link orders = Link();
  Link heartbeat = Link();
};

// For rank 0. Returns the others in order, once all have come. Strangers are logged and dropped.
std::vector<Member> Admit(const Link& listener, const Options& options);

// For the others. Tries until rank 0 listens, and returns it once all have come.
std::vector<Member> Join(const Options& options);

// 32 bytes that nobody can guess.
std::string RandomBytes();

}  // namespace lossd::shard
