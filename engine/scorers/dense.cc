#include "engine/scorers/dense.h"

#include <algorithm>

#include "kernels/rows/across.h"
#include "kernels/rows/gradient.h"
#include "kernels/rows/refine.h"

namespace lossd {
namespace {

int64_t ScoreBytes(const BoundModel& model) {
  const int64_t vocab = model.weight.rows;
  return model.row_bytes() + (model.fused != nullptr ? model.fused->ScratchPerRow(vocab)
                                                     : Scratch::Bytes(DType::kF32, 1, vocab));
}

int64_t BestRows(const BoundModel& model) {
  return model.fused != nullptr ? model.backend.profile().fused_rows
                                : model.backend.profile().blas_rows;
}

}  // namespace

DeviceArray<RowStats> ScoreBlocks(const ScorerInputs& in, const BoundModel& model, RowRange rows,
                                  int64_t block_rows, const std::function<void(RowBlock)>& score) {
  const auto targets = model.ColumnsOf(std::span(in.task.targets).subspan(rows.begin, rows.size()));
  const RowOptions options = model.OptionsOf(rows);
  RowView view = model.Rows(rows);
  DeviceArray<RowStats> stats(in.backend, rows.size());
  for (int64_t first = 0; first < rows.size(); first += block_rows) {
    in.context.CheckInterrupt();
    score({first, view.Block(first, std::min(block_rows, rows.size() - first)), options.From(first),
           targets.from(first), stats.from(first)});
  }
  return stats;
}

Scratch ScoreBlock(const BoundModel& model, const RowBlock& block, const Kept& kept,
                   const CandidateLists& candidates) {
  if (model.fused != nullptr) {
    model.fused->Score(block.x, model.weight, block.options, block.targets, block.stats, kept,
                       model.communicator, candidates);
    return {};
  }
  Scratch products = model.Products(block.x, 0, model.weight.rows, kept.first);
  RunAcross(model.communicator, model.backend,
            ScoreLogits{products, block.options, block.targets, block.stats, kept,
                        model.communicator != nullptr});
  return products;
}

void RefineTargets(const ScorerInputs& in, const BoundModel& model, RowRange rows,
                   const RowBlock& block) {
  if (in.backend.Truncates(block.x.dtype)) {
    RunAcross(model.communicator, in.backend,
              RefineRows{block.x, model.weight.stored, block.options, block.targets, block.stats});
  }
  if (!model.whole_bias) return;
  const DeviceArray<int32_t> tokens(
      in.backend, std::span(in.task.targets).subspan(rows.begin + block.first, block.x.rows));
  in.backend.Run(
      UnmaskTargets{block.x.rows, model.whole_bias, block.options, tokens.data(), block.stats});
}

ScorerCosts DenseCosts(const BoundModel& policy, const std::optional<BoundModel>& reference) {
  const bool in_place = policy.fused != nullptr || policy.weight.dtype == DType::kF32;
  ScorerCosts costs{
      .score_per_row = ScoreBytes(policy),
      .tile_per_row = policy.row_bytes(),
      .tile_per_entry = in_place ? 0 : 4,
      .best_rows = BestRows(policy),
      .kept_alignment = policy.fused != nullptr ? policy.fused->KeptAlignment() : kPack};
  if (reference) {
    costs.score_per_row = std::max(costs.score_per_row, ScoreBytes(*reference));
    costs.best_rows = std::min(costs.best_rows, BestRows(*reference));
  }
  return costs;
}

void FillTile(const BoundModel& model, const LogitOptions& options,
              const Coefficients* coefficients, const Matrix& x, int64_t first_col,
              const Matrix& out) {
  if (model.fused == nullptr) {
    const Scratch products = model.Products(x, first_col, out.cols, out);
    return model.backend.Run(DifferentiateLogits{products, static_cast<int>(first_col),
                                                 options.Cols(first_col, out.cols), coefficients,
                                                 out});
  }
  model.weight.ForEachSlice(first_col, out.cols, [&](const Matrix& slice, int64_t col) {
    model.fused->Differentiate(x, slice, first_col + col, options.Cols(first_col + col, slice.rows),
                               coefficients, out.Cols(col, slice.rows));
  });
}

Factors Normalise(const Task& task, DType dtype, std::vector<Coefficients>& all, float largest) {
  float heaviest = task.class_weights.empty() ? 1 : 0;
  for (const float weight : task.class_weights) heaviest = MaxFinite(heaviest, weight);
  for (const Coefficients& k : all) {
    largest = MaxFinite(MaxFinite(largest, k.entry),
                        std::fabs(k.a) + std::fabs(k.b) + std::fabs(k.c) * heaviest);
  }
  const float unit = UnitFor(largest);
  Factors factors{std::vector(all.size(), unit), std::vector(all.size(), unit)};
  for (Coefficients& k : all) {
    const float rounded = RoundTo(dtype, k.entry / unit);
    factors.residual.push_back(k.entry - rounded * unit);
    factors.targets.push_back(k.target);
    k = {k.top, k.a / unit, k.b / unit, k.c / unit, rounded, k.target};
  }
  return factors;
}

void RewriteKept(const BoundModel& model, const Selection& selection, const Kept& kept,
                 const std::vector<Coefficients>& normalised, const std::vector<float>& kept_scales,
                 int64_t block_rows) {
  const int64_t served = std::ssize(kept_scales);
  const DeviceArray coefficients(model.backend, normalised);
  const DeviceArray scales(model.backend, kept_scales);
  kept.ForEachPart([&](const Matrix& part, int64_t col) {
    model.backend.Run(RescaleKept{part.Rows(0, served), static_cast<int>(col),
                                  model.options.class_weights.Cols(col, part.cols),
                                  coefficients.data(), scales.data()});
  });
  const auto redone = std::span(selection.rows).subspan(served);
  const RowOptions options = model.OptionsOf(redone);
  RowView view = model.Rows(redone);
  for (int64_t row = served; row < selection.size(); row += block_rows) {
    const Matrix x = view.Block(row - served, std::min(block_rows, selection.size() - row));
    kept.Rows(row, x.rows).ForEachPart([&](const Matrix& part, int64_t col) {
      FillTile(model, options.From(row - served), coefficients.from(row), x, col, part);
    });
  }
}

Buffer LogpOf(Backend& backend, const DeviceArray<RowStats>& stats, int64_t rows) {
  const Tensor logp = Allocated(backend, {DType::kF32, {rows, 1}});
  CopyRows(backend, MatrixOf(logp), LogpColumn(stats.data(), rows));
  return logp.owner;
}

}  // namespace lossd
