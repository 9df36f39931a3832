// Other ways to write a request, which must all have the same answer.
#pragma once

#include "kernels/backend.h"
#include "lossd/executor.h"

namespace lossd::soak {

// For GRPO and the preference losses: [B, T] becomes [1, B * T], with `cu_seqlens`.
void Pack(Request& request);

// For `logprobs` and GRPO: every token's support is the whole vocabulary.
void AddFullSupports(Request& request, Backend& backend);

// For `logprobs`: score ids, top ids and a temperature of 1 for each token, none of which get an
// upstream gradient.
void AddUnusedSets(Request& request, Backend& backend);

// The last columns of the trained weight become its adapter.
void SplitOffAdapter(Request& request, Backend& backend);
// Puts the gradients of those two parts side by side again.
void JoinAdapter(const Request& request, TensorMap& gradients, Backend& backend);

}  // namespace lossd::soak
