// The scorer for losses over each row's softmax statistics.

#include <algorithm>

#include "engine/scorers/dense.h"
#include "engine/scorers/top_tokens.h"
#include "kernels/rows/gradient.h"

namespace lossd {
namespace {

Transform TransformOf(const Task& task, int32_t row) {
  const Transform& transform = task.model.transform;
  return task.temperatures.empty() ? transform : transform.Over(task.temperatures[row]);
}

class SoftmaxScorer : public Scorer {
 public:
  explicit SoftmaxScorer(const ScorerInputs& in)
      : in_(in), policy_(in.task.model, in.task, in.tensors, in.backend, in.settings, in.context) {
    if (in.task.other && in.forward) {
      reference_.emplace(*in.task.other, in.task, in.tensors, in.backend, in.settings, in.context);
    }
  }

  const BoundModel& model() const override { return policy_; }

  const char* kernels() const override { return policy_.kernels(); }

  ScorerCosts costs() const override {
    ScorerCosts costs = DenseCosts(policy_, reference_);
    costs.score_per_row += TopBytes(in_.task, policy_);
    costs.rewrites = in_.task.smooths;
    // The slope of a softcap cannot be told apart from p again.
    costs.can_keep = !in_.task.smooths || !policy_.options.transform.capped();
    return costs;
  }

  Pending Score(RowRange rows, const Kept& kept, int64_t block_rows) override {
    const ProfilerRange range(in_.backend, "lossd score");
    Pending pending;
    if (reference_) {
      const auto stats = Enqueue(*reference_, rows, block_rows, {});
      FetchRows(pending, in_.task, rows, LogpOf(in_.backend, stats, rows.size()),
                in_.scores.reference_logp);
    }
    stats_ = in_.task.sets.tops > 0 ? ScoreWithTop(in_, policy_, rows, block_rows)
                                    : Enqueue(policy_, rows, block_rows, kept);
    FetchRows(pending, in_.task, rows, LogpOf(in_.backend, stats_, rows.size()), in_.scores.logp);
    if (in_.task.all_stats || in_.for_gradients) {
      FetchRows(pending, in_.task, rows, stats_.buffer(), in_.scores.stats);
    }
    return pending;
  }

  RowStats* latest_stats() const override { return stats_.data(); }

  bool IsFinite(int32_t row) const override {
    const RowStats& stats = in_.scores.stats[row];
    // A softcap would hide an infinite hidden state.
    return std::isfinite(stats.logp + stats.entropy) && !policy_.options.transform.capped();
  }

  // The entropy's gradient is -p * (ln p + entropy). A kept p with a relative error of e gives ln p
  // an absolute error of e, which is noise of e * p in each entry off the target. That is accepted
  // if it is no more than one more rounding of the whole row's gradient. It is too much on nearly
  // uniform rows, where ln p + entropy is near 0, unless the target's entry outweighs it.
  bool KeptServes(int32_t row, const RowGrad& grad) const override {
    if (grad.entropy == 0 && grad.logit_sum == 0) return true;
    if (policy_.options.transform.capped()) return false;  // The kept values include the slope.
    const RowStats& stats = in_.scores.stats[row];
    const float of_p = grad.lse + 2 * grad.lse_square * stats.lse() - grad.logp;
    // fp32 has bits to spare.
    const float weight =
        std::fabs(grad.entropy) * (policy_.weight.dtype == DType::kF32 ? 0.05f : 1);
    const float norm = std::exp(stats.log_sum_sq / 2);  // of p
    const float noise = weight * std::min(norm, stats.rest);
    const float target = CoefficientsOf(row, grad).entry / TransformOf(in_.task, row).gain();
    // By Jensen's inequality, the mean of ln p under the weights p^2 is at least log_sum_sq.
    const float whole =
        norm * (std::fabs(grad.entropy) * (stats.entropy + stats.log_sum_sq) - std::fabs(of_p));
    return !(noise > std::max(std::fabs(target), whole));
  }

  // Without smoothing or the entropy's gradient, each kept row is a multiple of its gradient off
  // the target. That is no use if a z-loss nearly cancels the multiple, as the target's entry would
  // then overflow.
  bool Rewrites(const Selection& selection) const override {
    for (int64_t i = 0; i < selection.size(); ++i) {
      const RowGrad& grad = selection.grads[i];
      if (!IsMultipleOfKept(grad)) return true;
      if (grad.lse == 0 && grad.lse_square == 0) continue;
      const double of_lse = grad.lse + 2 * grad.lse_square * StatsOf(selection, i).lse();
      if (2 * std::fabs(of_lse) >= std::fabs(grad.logp)) return true;
    }
    return false;
  }

  Factors Complete(const Selection& selection, const Kept& kept, int64_t served,
                   int64_t block_rows) override {
    if (!Rewrites(selection)) return Proportional(selection, kept);
    std::vector<Coefficients> all = CoefficientsOf(selection);
    Factors factors = Normalise(in_.task, policy_.weight.dtype, all);
    std::vector<float> scales(served);
    for (int64_t i = 0; i < served; ++i) scales[i] = StatsOf(selection, i).kept_scale;
    RewriteKept(policy_, selection, kept, all, scales, block_rows);
    return factors;
  }

  std::optional<Factors> HiddenFactors(const Selection& selection) const override {
    if (!std::ranges::all_of(selection.grads, IsMultipleOfKept)) return std::nullopt;
    const size_t size = selection.size();
    Factors factors{
        std::vector<float>(size), {}, std::vector<float>(size), std::vector<int32_t>(size)};
    for (size_t i = 0; i < size; ++i) {
      const Coefficients k = CoefficientsOf(selection.rows[i], selection.grads[i]);
      factors.hidden[i] = k.a * StatsOf(selection, i).kept_scale;
      factors.residual[i] = k.entry;
      factors.targets[i] = k.target;
    }
    return factors;
  }

  Tiles Recompute(const Selection& selection) override {
    std::vector<Coefficients> all = CoefficientsOf(selection);
    Factors factors = Normalise(in_.task, policy_.weight.dtype, all);
    return {std::move(factors),
            [this, coefficients = DeviceArray(in_.backend, all),
             options = policy_.OptionsOf(selection.rows)](int64_t first_row, const Matrix& x,
                                                          int64_t first_col, const Matrix& out) {
              FillTile(policy_, options.From(first_row), coefficients.from(first_row), x, first_col,
                       out);
            }};
  }

 private:
  static bool IsMultipleOfKept(const RowGrad& grad) {
    return grad.logit_sum == 0 && grad.entropy == 0;
  }

  const RowStats& StatsOf(const Selection& selection, int64_t i) const {
    return in_.scores.stats[selection.rows[i]];
  }

  DeviceArray<RowStats> Enqueue(const BoundModel& model, RowRange rows, int64_t block_rows,
                                const Kept& kept) const {
    return ScoreBlocks(in_, model, rows, block_rows, [&](const RowBlock& block) {
      ScoreBlock(model, block, kept.Rows(block.first, block.x.rows));
      RefineTargets(in_, model, rows, block);
    });
  }

  Coefficients CoefficientsOf(int32_t row, const RowGrad& grad) const {
    return CoefficientsFor(in_.task, in_.scores, policy_, row, grad);
  }

  std::vector<Coefficients> CoefficientsOf(const Selection& selection) const {
    std::vector<Coefficients> all(selection.size());
    for (int64_t i = 0; i < selection.size(); ++i) {
      all[i] = CoefficientsOf(selection.rows[i], selection.grads[i]);
    }
    return all;
  }

  // The hidden gradient takes the target's term apart, in fp32. The weight's cannot, so the term
  // goes into the matrix in between.
  Factors Proportional(const Selection& selection, const Kept& kept) const {
    const size_t size = selection.size();
    Factors factors{std::vector<float>(size), std::vector<float>(size), std::vector<float>(size),
                    std::vector<int32_t>(size)};
    std::vector<float> entries(size);
    for (size_t i = 0; i < size; ++i) {
      // The entry is a ratio of two coefficients, either of which a tiny row gradient could
      // underflow.
      const RowGrad& grad = selection.grads[i];
      const Coefficients k = CoefficientsOf(
          selection.rows[i],
          {.logp = 1, .lse = grad.lse / grad.logp, .lse_square = grad.lse_square / grad.logp});
      const double multiple = static_cast<double>(k.a) * StatsOf(selection, i).kept_scale;
      const double factor = multiple * grad.logp;
      const double exact = k.entry == 0 ? 0 : k.entry / multiple;
      entries[i] = RoundTo(kept.first.dtype, exact);
      const double correction = exact / entries[i];
      factors.hidden[i] = factor;
      const bool absorbs = k.target < kept.cols() && std::fabs(correction - 1) < 0x1p-7;
      factors.weight[i] = absorbs ? factor * correction : factor;
      factors.residual[i] = k.entry * grad.logp;
      factors.targets[i] = k.target;
    }
    const DeviceArray targets(in_.backend, factors.targets);
    const DeviceArray values(in_.backend, entries);
    factors.finish = [=, this] {
      kept.ForEachPart([&](const Matrix& part, int64_t col) {
        in_.backend.Run(SetTargets{part, static_cast<int>(col), targets.data(), values.data()});
      });
    };
    return factors;
  }

  ScorerInputs in_;
  BoundModel policy_;
  std::optional<BoundModel> reference_;
  DeviceArray<RowStats> stats_;
};

}  // namespace

Coefficients CoefficientsFor(const Task& task, const Scores& scores, const BoundModel& model,
                             int32_t row, const RowGrad& grad) {
  const int32_t target = task.targets[row];
  return Differentiate(scores.stats[row], grad, model.ColumnOf(target),
                       task.class_weights.empty() ? 1 : task.class_weights[target],
                       TransformOf(task, row));
}

std::unique_ptr<Scorer> MakeSoftmaxScorer(const ScorerInputs& inputs) {
  return std::make_unique<SoftmaxScorer>(inputs);
}

}  // namespace lossd
