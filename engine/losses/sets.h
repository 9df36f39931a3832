// Reads the inputs that give a softmax task's rows more than a target. Call these once the rows
// have been added. The ids stay on their device, where the scorer checks them.
#pragma once

#include "engine/losses/inputs.h"

namespace lossd {

// The most score ids, and the widest support, of one position.
inline constexpr int64_t kMostScoreIds = 1 << 14;
inline constexpr int64_t kWidestSupport = 1 << 20;

// The engine then fills Scores::score_logp and Scores::rest_logp.
void ReadScoreIds(Task& task, Inputs& inputs, const std::string& name);

// Does nothing if the input is absent. Scores::logp, score_logp, rest_logp and reference_logp are
// then normalised over each row's support. `target_ids` is the input that the targets came from.
void ReadSupport(Task& task, Inputs& inputs, const std::string& name,
                 const std::string& target_ids);

// Likewise. The input is shaped like the positions.
void ReadTemperatures(Task& task, Inputs& inputs, const std::string& name);

}  // namespace lossd
