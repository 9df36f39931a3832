// Finds what makes a step a bad one, and names its token.
#pragma once

#include <string>

#include "engine/losses/loss.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {

// Sets Scores::bad and Scores::inspected, once all scores are ready. `outputs` are the loss's.
void Inspect(const Loss& loss, const TensorMap& outputs, Scores& scores);

// For a plan whose Forward has waited for all scores, and whose Backward waits for nothing. A bad
// row is then known at once, and not only when the stream gets to Inspect.
void InspectRows(const Loss& loss, Scores& scores);

// Turns a row into a sequence, a position and a token id.
v1::BadStep Locate(const Task& task, const BadValue& bad);

// Such as "ratio is 1.63e+05 at sequence 1, position 2, token id 77".
std::string Summary(const v1::BadStep& step);

}  // namespace lossd
