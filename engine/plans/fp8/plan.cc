// The plan that multiplies each row's small probabilities in FP8, and only its large ones exactly.
//
// Forward is exact. It splits each chunk's kept matrix, and keeps the picks and as many columns of
// the tail as fit. For a frozen head it multiplies the tail at once, and keeps only the products.

#include <algorithm>
#include <cmath>

#include "engine/planner/choose.h"
#include "engine/plans/fp8/gradients.h"
#include "kernels/fp8/transpose.h"

namespace lossd {
namespace {

using v1::Execution;
using v1::Fp8Report;

// With bf16's own two roundings, of the picks and of the result, this stays under 3.5e-3.
constexpr double kMostNoise = 2.5e-3;
// A step that is up to so much noisier is tried once more, with a threshold that is so much lower.
constexpr double kMendableNoise = 8 * kMostNoise;
constexpr float kLowering = 16;

class Fp8Plan : public Plan {
 public:
  explicit Fp8Plan(const Fp8Tiling& tiling) : tiling_(tiling) {}

  Work Forward(ForwardPass& pass) override {
    const int64_t rows = pass.rows();
    const bool keeps = tiling_.kept_cols > 0;
    if (keeps) {
      Prepare(pass);
      tiling_.multiplies ? ScoreAndMultiply(pass) : ScoreAndKeep(pass);
    } else {
      pass.EnqueueOutputs(pass.scorer.Score({0, rows}, {}, tiling_.score_rows));
    }
    return {.plan = Execution::FP8,
            .rows = rows,
            .chunks = CeilDiv(rows, tiling_.chunk_rows),
            .workspace_bytes = tiling_.working_bytes,
            .flops = pass.ScoringFlops() + (tiling_.multiplies ? pass.GemmFlops(rows) : 0),
            .held_bytes = keeps ? std::optional(tiling_.held_bytes) : std::nullopt,
            .borrowed_bytes = pass.ProblemOf(rows).gradient_bytes};
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    if (kept_) pass.MakeRoom(tiling_.working_bytes);
    const Selection& selection = pass.Selected(
        tiling_.sums_ahead ? SumOffTarget(pass)
                           : MultiplyKept(pass, {tiling_.early_cols, tiling_.kept_cols}));
    Work work{Execution::FP8, selection.size()};
    if (selection.size() == 0) {
      kept_.reset();
      Clear(pass.backend, pass.gradients.Open());
      return work;
    }
    // The entropy's gradient is no multiple of a kept row.
    if (std::ranges::any_of(selection.grads,
                            [](const RowGrad& grad) { return grad.entropy != 0; })) {
      kept_.reset();
    }
    if (!weight_) weight_ = OperandScales::OfWeight(pass.model());

    Fp8Report::Obstacle obstacle = Fp8Report::WORKSPACE;
    for (const float fraction : {kFp8Fraction, kFp8Fraction / kLowering}) {
      const std::optional<Fp8Gradients::Estimate> estimate = Attempt(pass, fraction, work);
      if (!estimate) break;
      if (estimate->noise <= kMostNoise) {
        work.fp8.emplace().set_entries_per_row(static_cast<double>(estimate->entries) / work.rows);
        work.fp8->set_relative_error(std::hypot(estimate->noise, estimate->rounding));
        return work;
      }
      pass.gradients.Discard();
      obstacle = Fp8Report::INACCURATE;
      if (!(estimate->noise <= kMendableNoise)) break;
    }
    pass.fp8.obstacle = obstacle;
    return std::nullopt;
  }

 private:
  void Prepare(const ForwardPass& pass) {
    const Fp8Sweep& sweep = tiling_.sweep;
    weight_ = OperandScales::OfWeight(pass.model());
    kept_ = SplitColumns{{pass.backend, {0, pass.rows()}, sweep.fraction, sweep.slots},
                         tiling_.kept_cols,
                         std::nullopt,
                         tiling_.slice_cols,
                         nullptr};
  }

  // Calls split(a chunk's kept matrix, its first row) after scoring each.
  Pending ScoreChunks(ForwardPass& pass, int64_t cols,
                      const std::function<void(const Matrix&, int64_t)>& split) const {
    const Scratch room(pass.backend, pass.model().weight.dtype, tiling_.chunk_rows, cols);
    Pending scores;
    for (int64_t row = 0; row < pass.rows(); row += tiling_.chunk_rows) {
      const Matrix chunk = room.Rows(0, std::min(tiling_.chunk_rows, pass.rows() - row));
      scores.Append(pass.scorer.Score({row, row + chunk.rows}, chunk, tiling_.score_rows));
      split(chunk, row);
    }
    return scores;
  }

  void ScoreAndKeep(ForwardPass& pass) {
    const BoundModel& model = pass.model();
    const int64_t cols = std::min(tiling_.kept_cols, model.weight.rows);
    const KeptTail& tail = kept_->tail.emplace(
        pass.backend, pass.rows(), cols,
        tiling_.in_gradient ? &pass.wanted.at(pass.task.model.weight) : nullptr);
    Pending scores = ScoreChunks(pass, cols, [&](const Matrix& chunk, int64_t row) {
      tail.ForEachSlice({0, cols}, cols, [&](const Fp8Matrix& lines, int64_t col) {
        kept_->rows.Split(model, *weight_, chunk.Cols(col, lines.rows), pass.scorer.latest_stats(),
                          row, col, {.by_token = lines.Cols(row, chunk.rows)});
      });
    });
    kept_->split = pass.backend.Record();
    pass.EnqueueOutputs(std::move(scores), MultiplyKept(pass, {0, tiling_.early_cols}));
  }

  // The tail's product with the weight needs no row gradient, so a GPU forms it while the host
  // works.
  Overlap MultiplyKept(const Pass& pass, RowRange cols) {
    if (!kept_ || !kept_->tail || !pass.Wants(pass.task.model.hidden) || cols.size() == 0) {
      return nullptr;
    }
    return [this, &model = pass.model(), cols] {
      kept_->tail->ForEachSlice(cols, tiling_.slice_cols, [&](const Fp8Matrix& lines, int64_t col) {
        const Fp8Scratch tail(model.backend, lines.cols, lines.rows);
        model.backend.Run(TransposeBytes{lines, tail});
        kept_->rows.Multiply(model, tail, weight_->QuantiseWeight(model, col, tail.cols), 0, col);
      });
    };
  }

  // A frozen head's tail has been multiplied already, but its picks need no row gradient either.
  Overlap SumOffTarget(const Pass& pass) {
    if (!kept_) return nullptr;
    return [this, &model = pass.model()] {
      kept_->off_target = kept_->rows.SumOffTarget(model, *weight_);
    };
  }

  void ScoreAndMultiply(ForwardPass& pass) {
    const BoundModel& model = pass.model();
    const int64_t cols = model.weight.rows;
    // Each chunk reads all of the weight, so that is quantised only once if it fits.
    const Fp8Scratch whole =
        tiling_.slice_cols >= cols ? weight_->QuantiseWeight(model, 0, cols) : Fp8Scratch();
    const Fp8Scratch room(pass.backend, tiling_.chunk_rows, cols);
    const auto multiply = [&](int64_t row) {
      const Fp8Matrix tail = room.Rows(0, std::min(room.rows, pass.rows() - row));
      for (int64_t col = 0; col < cols; col += tiling_.slice_cols) {
        const int64_t count = std::min(tiling_.slice_cols, cols - col);
        kept_->rows.Multiply(model, tail.Cols(col, count),
                             whole ? whole : weight_->QuantiseWeight(model, col, count), row, col);
      }
    };
    const int64_t last = (pass.rows() - 1) / tiling_.chunk_rows * tiling_.chunk_rows;
    Pending scores = ScoreChunks(pass, cols, [&](const Matrix& chunk, int64_t row) {
      kept_->rows.Split(model, *weight_, chunk, pass.scorer.latest_stats(), row, 0,
                        {.by_row = room.Rows(0, chunk.rows)});
      if (row < last) multiply(row);
    });
    kept_->split = pass.backend.Record();
    if (tiling_.sums_ahead) {
      // Now, as the formula will hold up that stream.
      const std::unique_ptr<Backend> side = pass.workspace.OpenSide(pass.backend.device());
      side->WaitFor(*kept_->split);
      kept_->rows.FetchCounts(*side);
    }
    pass.EnqueueOutputs(std::move(scores), [&] { multiply(last); });
  }

  // Uses up what was kept. Nothing if the workspace is too small.
  std::optional<Fp8Gradients::Estimate> Attempt(BackwardPass& pass, float fraction, Work& work) {
    const int64_t rows = kept_ ? pass.rows() : pass.Selected().size();
    const int64_t widest = Agreed(pass.context.votes, pass.model().weight.rows);
    std::optional<Fp8Sweep> sweep = tiling_.sweep;
    if (!kept_) {
      Problem problem = pass.ProblemOf(rows);
      if (pass.gradients.has_hidden()) problem.hidden_gradient_bytes = 0;
      sweep = Agreed(pass.context.votes,
                     PlanFp8Sweep(problem, fraction, pass.workspace_bytes, pass.execution));
      if (!sweep) return std::nullopt;
      pass.MakeRoom(sweep->working_bytes);
    }
    const bool multiplied = kept_ && tiling_.multiplies;
    work.workspace_bytes = kept_ ? tiling_.working_bytes : sweep->working_bytes;
    Fp8Gradients gradients(pass, kept_.has_value(), *sweep, *weight_, widest);
    const Fp8Gradients::Estimate estimate = gradients.Run(std::exchange(kept_, std::nullopt));
    work.chunks += std::max<int64_t>(gradients.tiles(), 1);
    work.flops += gradients.flops() + (multiplied ? 0 : pass.GradientFlops(rows));
    return estimate;
  }

  const Fp8Tiling tiling_;
  std::optional<OperandScales> weight_;
  std::optional<SplitColumns> kept_;
};

}  // namespace

std::unique_ptr<Plan> MakeFp8Plan(const Fp8Tiling& tiling) {
  return std::make_unique<Fp8Plan>(tiling);
}

}  // namespace lossd
