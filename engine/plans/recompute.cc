// The plan that keeps nothing. Backward forms the logits again, a tile at a time.

#include <algorithm>

#include "engine/planner/choose.h"

namespace lossd {
namespace {

class Sweeper {
 public:
  Sweeper(Scorer& scorer, const Selection& selection, const Sweep& sweep, const Sinks& sinks,
          const EngineContext& context)
      : model_(scorer.model()),
        backend_(model_.backend),
        sweep_(sweep),
        widest_(Agreed(context.votes, model_.weight.rows)),
        context_(context),
        tiles_(scorer.Recompute(selection)),
        writer_(model_, selection, tiles_.factors, sinks),
        hidden_(model_.Rows(selection.rows)),
        tile_(backend_, model_.weight.dtype, sweep.rows, sweep.cols) {}

  // Visits the tiles of `rows` of the selection, a slice of the vocabulary at a time.
  void Run(RowRange rows, bool for_hidden, const Matrix& weight, const Matrix& bias) {
    const int64_t vocab = model_.weight.rows;
    const int64_t width = model_.weight.cols;
    const bool one_slice = sweep_.cols >= widest_;
    const int64_t held_rows = one_slice ? std::min(sweep_.rows, rows.size()) : rows.size();
    const Scratch hidden_sums =
        for_hidden ? Scratch(backend_, DType::kF32, held_rows, width) : Scratch();
    const Scratch weight_sums = weight && weight.dtype != DType::kF32 && rows.size() > sweep_.rows
                                    ? Scratch(backend_, DType::kF32, sweep_.cols, width)
                                    : Scratch();
    const float unit = tiles_.factors.weight.front();

    for (int64_t col = 0; col < widest_; col += sweep_.cols) {
      const int64_t cols = std::min(sweep_.cols, vocab - col);
      const Matrix slice = weight_sums ? weight_sums.Rows(0, cols) : weight.Rows(col, cols);
      for (int64_t row = rows.begin; row < rows.end; row += sweep_.rows) {
        context_.CheckInterrupt();
        // A barrier, at which the other ranks learn of an interrupt on this one.
        OnAll(context_.votes, true);
        const int64_t count = std::min(sweep_.rows, rows.end - row);
        const Matrix sums = hidden_sums.Rows(one_slice ? 0 : row - rows.begin, count);
        const Matrix m = tile_.Rows(0, count).Cols(0, cols);
        const Matrix x = hidden_.Block(row, count);
        if (cols > 0) tiles_.fill(row, x, col, m);
        if (cols > 0 && for_hidden) {
          backend_.RunGemm({m, false, model_.weight.Rows(col, cols), false, sums, 1, col > 0});
        }
        if (for_hidden && col + sweep_.cols >= widest_) writer_.Write(row, sums);
        if (cols == 0) continue;
        ++count_;
        const bool add = row > rows.begin;
        if (weight) backend_.RunGemm({m, true, x, false, slice, unit, add});
        if (bias) backend_.SumRows({m, m.rows, bias.Cols(col, cols), nullptr, unit, add});
      }
      if (weight_sums) CopyRows(backend_, weight.Rows(col, cols), slice);
    }
  }

  int64_t count() const { return count_; }

 private:
  const BoundModel& model_;
  Backend& backend_;
  Sweep sweep_;
  int64_t widest_;  // Ranks walk one grid of tiles, so a shorter slice's last ones may be empty.
  const EngineContext& context_;
  Tiles tiles_;
  HiddenWriter writer_;
  RowView hidden_;
  Scratch tile_;
  int64_t count_ = 0;
};

// Returns the number of tiles.
int64_t MultiplyTiles(Scorer& scorer, const Selection& selection, const Sweep& sweep,
                      const Sinks& sinks, const EngineContext& context) {
  Sweeper sweeper(scorer, selection, sweep, sinks, context);
  const int64_t rows = selection.size();
  const bool for_hidden = static_cast<bool>(sinks.hidden);
  if (!sweep.twice) {
    sweeper.Run({0, rows}, for_hidden, sinks.weight, sinks.bias);
    return sweeper.count();
  }
  for (int64_t first = 0; for_hidden && first < rows; first += sweep.rows) {
    sweeper.Run({first, std::min(rows, first + sweep.rows)}, true, {}, {});
  }
  if (sinks.weight || sinks.bias) sweeper.Run({0, rows}, false, sinks.weight, sinks.bias);
  return sweeper.count();
}

class RecomputePlan : public Plan {
 public:
  explicit RecomputePlan(const Tiling& tiling) : tiling_(tiling) {}

  Work Forward(ForwardPass& pass) override {
    const int64_t rows = pass.rows();
    pass.EnqueueOutputs(rows > 0 ? pass.scorer.Score({0, rows}, {}, tiling_.score_rows)
                                 : Pending());
    return {.plan = tiling_.plan,
            .rows = rows,
            .chunks = rows > 0 ? CeilDiv(rows, tiling_.score_rows) : 0,
            .workspace_bytes = tiling_.working_bytes,
            .flops = pass.ScoringFlops()};
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    const Sinks sinks = pass.gradients.Open();
    const Selection& selection = pass.Selected();
    const int64_t rows = selection.size();
    if (rows == 0) {
      Clear(pass.backend, sinks);
      return Work{tiling_.plan};
    }
    const Sweep sweep = Agreed(
        pass.context.votes, PlanSweep(pass.ProblemOf(rows), pass.workspace_bytes, pass.execution));
    pass.workspace.MakeRoom(sweep.working_bytes);
    return Work{.plan = tiling_.plan,
                .rows = rows,
                .chunks = MultiplyTiles(pass.scorer, selection, sweep, sinks, pass.context),
                .workspace_bytes = sweep.working_bytes,
                .flops = pass.GemmFlops(rows) + pass.GradientFlops(rows)};
  }

 private:
  const Tiling tiling_;
};

}  // namespace

std::unique_ptr<Plan> MakeRecomputePlan(const Tiling& tiling) {
  return std::make_unique<RecomputePlan>(tiling);
}

}  // namespace lossd
