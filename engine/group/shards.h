// Which rows of a call's heads each rank of a VocabGroup has.
#pragma once

#include <vector>

#include "engine/group/votes.h"
#include "engine/losses/roles.h"
#include "kernels/backend.h"
#include "lossd/executor.h"

namespace lossd {

struct ShardedHead {
  ModelRoles names;
  Slice slice;    // this rank's rows, perhaps none
  int64_t vocab;  // the rows of all ranks
};

// The same on all ranks, except for the slices.
struct Shards {
  std::vector<ShardedHead> heads;  // the trained one, then perhaps a reference or a teacher
  std::vector<int> owners;         // the ranks that have rows
  int widest = 0;                  // the rank with the most. Its plan fits the others too
  bool mixed_kernels = false;      // only some ranks could run the fused kernels
  uint64_t digest = 0;             // of all that the ranks have in common
};

// One vote, in which the ranks tell their sizes. Refuses on all of them unless they have brought
// the same call, apart from the rows of its heads.
Shards AgreeOnShards(const Request& request, Backend& backend, VocabGroup& group,
                     GroupVotes& votes);

}  // namespace lossd
