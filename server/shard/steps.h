// Forward and Backward as every rank runs them, inside Votes::Together.
#pragma once

#include "engine/runner.h"
#include "server/shard/group.h"

namespace lossd::shard {

// The heads are this rank's slices. The other tensors have memory, and are filled from the
// leader's. The result's step keeps the inputs, and ignores those that its Backward is given.
EngineResult ShardedForward(Group& group, StepRunner& engine, Request request,
                            EngineContext context);

}  // namespace lossd::shard
