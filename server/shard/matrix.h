// The leader's handle on a matrix that is spread over the group.
#pragma once

#include "kernels/spread.h"
#include "server/shard/command_queue.h"

namespace lossd::shard {

// Makes a spread matrix: `make` returns this rank's slice, and `command` has the others make
// theirs.
Tensor MakeSpread(CommandQueue& commands, control::Command command,
                  const std::function<Tensor()>& make);

// The number by which the other ranks know it.
uint64_t IdOf(const Tensor& matrix);

}  // namespace lossd::shard
