// Finds each row's likeliest tokens while the row is scored.
#pragma once

#include "engine/scorers/scorer.h"

namespace lossd {

// The bytes that a row takes beyond those of plain scoring.
int64_t TopBytes(const Task& task, const BoundModel& model);

// Scores the rows, keeping nothing, and writes their part of the two outputs of Task::sets.
DeviceArray<RowStats> ScoreWithTop(const ScorerInputs& in, const BoundModel& model, RowRange rows,
                                   int64_t block_rows);

}  // namespace lossd
