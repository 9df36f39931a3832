// A rank other than the first.
#pragma once

#include "server/shard/options.h"

namespace lossd::shard {

// Joins the group and does as the leader says. Returns when it is dismissed, and throws if the
// group is lost.
void Follow(const Options& options);

}  // namespace lossd::shard
