// The first half of a loss over sequences, for a shard that has only parts of them: the numbers
// that the formula reads of each token. `Call.scores_only` in service.proto describes the outputs.
#pragma once

#include "engine/losses/loss.h"

namespace lossd {

namespace score_names {
inline constexpr const char* kLogp = "logp";
inline constexpr const char* kSecondLogp = "second_logp";
inline constexpr const char* kReferenceLogp = "reference_logp";
inline constexpr const char* kEntropy = "entropy";
inline constexpr const char* kLogitSums = "logit_sums";
inline constexpr const char* kVocabSize = "vocab_size";
}  // namespace score_names

// Scores the rows that `loss` would, and leaves out its formula. Refuses a loss without sequences.
std::unique_ptr<Loss> ScoresOnly(const Loss& loss);

}  // namespace lossd
