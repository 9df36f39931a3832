// The passes over all of a row's logits, which the scorers of softmax tasks share.
#pragma once

#include "engine/scorers/scorer.h"
#include "kernels/sets/top.h"

namespace lossd {

// Rows that are scored at once.
struct RowBlock {
  int64_t first;  // counted from the start of the range that is being scored
  Matrix x;       // their hidden states
  LogitOptions options;
  const int32_t* targets;
  RowStats* stats;  // out
};

// Calls `score` for each block of the rows, and returns the statistics that it wrote.
DeviceArray<RowStats> ScoreBlocks(const ScorerInputs& in, const BoundModel& model, RowRange rows,
                                  int64_t block_rows, const std::function<void(RowBlock)>& score);

// Returns the fp32 products, unless the kernel is fused and has none. Only a fused kernel collects
// candidates.
Scratch ScoreBlock(const BoundModel& model, const RowBlock& block, const Kept& kept,
                   const CandidateLists& candidates = {});

// Makes a scored block's `logp` as exact as fp32 allows. See RefineRows and UnmaskTarget.
void RefineTargets(const ScorerInputs& in, const BoundModel& model, RowRange rows,
                   const RowBlock& block);

// Those of the policy, and of a reference if there is one.
ScorerCosts DenseCosts(const BoundModel& policy, const std::optional<BoundModel>& reference);

// The gradient of the logits of `x`, over the vocabulary from `first_col` on.
void FillTile(const BoundModel& model, const LogitOptions& options,
              const Coefficients* coefficients, const Matrix& x, int64_t first_col,
              const Matrix& out);

// Divides all coefficients by one unit, so that M fits a 16-bit type, with any further entries of
// up to `largest`.
Factors Normalise(const Task& task, DType dtype, std::vector<Coefficients>& all, float largest = 0);

// Turns a kept matrix with the selection's rows into M. The kept values serve as many rows as there
// are `kept_scales`, and the others are recomputed, `block_rows` at a time.
void RewriteKept(const BoundModel& model, const Selection& selection, const Kept& kept,
                 const std::vector<Coefficients>& normalised, const std::vector<float>& kept_scales,
                 int64_t block_rows);

// Has a buffer's numbers for `rows` fetched into `to`, which holds `each` for every row of the
// task.
template <class T>
void FetchRows(Pending& pending, const Task& task, RowRange rows, const Buffer& from,
               std::vector<T>& to, int64_t each = 1) {
  to.resize(task.rows() * each);
  pending.Add(from, std::span(to).subspan(rows.begin * each, rows.size() * each));
}

// Most formulas read nothing else, and the GPU idles while the host reads.
Buffer LogpOf(Backend& backend, const DeviceArray<RowStats>& stats, int64_t rows);

}  // namespace lossd
