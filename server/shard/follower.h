// A rank other than the first.
#pragma once

#include "server/shard/options.h"

namespace lossd::shard {

// Joins the group and executes the leader's commands. Returns when the leader shuts the group down,
// and throws if a rank is lost.
void Follow(const Options& options);

}  // namespace lossd::shard
