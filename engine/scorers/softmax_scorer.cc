// The scorer for losses over each row's softmax statistics.

#include <algorithm>

#include "engine/scorers/scorer.h"
#include "kernels/rows/across.h"
#include "kernels/rows/gradient.h"
#include "kernels/rows/refine.h"

namespace lossd {
namespace {

class SoftmaxScorer : public Scorer {
 public:
  explicit SoftmaxScorer(const ScorerInputs& in)
      : in_(in), policy_(in.task.model, in.task, in.tensors, in.backend, in.settings, in.context) {
    if (in.task.other && in.forward) {
      reference_.emplace(*in.task.other, in.task, in.tensors, in.backend, in.settings, in.context);
    }
  }

  const BoundModel& model() const override { return policy_; }

  const char* kernels() const override {
    return policy_.fused != nullptr ? policy_.fused->name() : in_.backend.name();
  }

  ScorerCosts costs() const override {
    const bool in_place = policy_.fused != nullptr || policy_.weight.dtype == DType::kF32;
    ScorerCosts costs{
        .score_per_row = ScoreBytes(policy_),
        .tile_per_row = policy_.row_bytes(),
        .tile_per_entry = in_place ? 0 : 4,
        .best_rows = BestRows(policy_),
        .kept_alignment = policy_.fused != nullptr ? policy_.fused->KeptAlignment() : kPack,
        // The slope of a softcap cannot be told apart from p again.
        .can_keep = !in_.task.smooths || !policy_.options.transform.capped()};
    if (reference_) {
      costs.score_per_row = std::max(costs.score_per_row, ScoreBytes(*reference_));
      costs.best_rows = std::min(costs.best_rows, BestRows(*reference_));
    }
    return costs;
  }

  Pending Score(RowRange rows, const Kept& kept, int64_t block_rows) override {
    const auto targets =
        policy_.ColumnsOf(std::span(in_.task.targets).subspan(rows.begin, rows.size()));
    const ProfilerRange range(in_.backend, "lossd score");
    Pending pending;
    const auto fetch = [&](const Buffer& from, auto& to) {
      to.resize(in_.task.rows());
      pending.Add(from, std::span(to).subspan(rows.begin, rows.size()));
    };
    if (reference_) {
      const auto stats = Enqueue(*reference_, rows, block_rows, targets, {});
      fetch(LogpOf(stats, rows.size()), in_.scores.reference_logp);
    }
    stats_ = Enqueue(policy_, rows, block_rows, targets, kept);
    fetch(LogpOf(stats_, rows.size()), in_.scores.logp);
    if (in_.task.all_stats || in_.for_gradients) fetch(stats_.buffer(), in_.scores.stats);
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
    const float target = CoefficientsOf(row, grad).entry / policy_.options.transform.gain();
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
    Factors factors = Normalise(all);
    std::vector<float> scales(served);
    for (int64_t i = 0; i < served; ++i) scales[i] = StatsOf(selection, i).kept_scale;
    const DeviceArray coefficients(in_.backend, all);
    const DeviceArray kept_scales(in_.backend, scales);
    kept.ForEachPart([&](const Matrix& part, int64_t col) {
      in_.backend.Run(RescaleKept{part.Rows(0, served), static_cast<int>(col),
                                  policy_.options.class_weights.Cols(col, part.cols),
                                  coefficients.data(), kept_scales.data()});
    });
    RowView others = policy_.Rows(std::span(selection.rows).subspan(served));
    for (int64_t row = served; row < selection.size(); row += block_rows) {
      const Matrix x = others.Block(row - served, std::min(block_rows, selection.size() - row));
      kept.Rows(row, x.rows).ForEachPart([&](const Matrix& part, int64_t col) {
        FillTile(coefficients.from(row), x, col, part);
      });
    }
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
    Factors factors = Normalise(all);
    return {std::move(factors),
            [this, coefficients = DeviceArray(in_.backend, all)](
                int64_t first_row, const Matrix& x, int64_t first_col, const Matrix& out) {
              FillTile(coefficients.from(first_row), x, first_col, out);
            }};
  }

 private:
  static bool IsMultipleOfKept(const RowGrad& grad) {
    return grad.logit_sum == 0 && grad.entropy == 0;
  }

  // The gradient of the logits of `x`, over the vocabulary from `first_col` on.
  void FillTile(const Coefficients* coefficients, const Matrix& x, int64_t first_col,
                const Matrix& out) const {
    if (policy_.fused == nullptr) {
      const Scratch products = policy_.Products(x, first_col, out.cols, out);
      return in_.backend.Run(DifferentiateLogits{products, static_cast<int>(first_col),
                                                 policy_.options.Cols(first_col, out.cols),
                                                 coefficients, out});
    }
    policy_.weight.ForEachSlice(first_col, out.cols, [&](const Matrix& slice, int64_t col) {
      policy_.fused->Differentiate(x, slice, first_col + col,
                                   policy_.options.Cols(first_col + col, slice.rows), coefficients,
                                   out.Cols(col, slice.rows));
    });
  }

  const RowStats& StatsOf(const Selection& selection, int64_t i) const {
    return in_.scores.stats[selection.rows[i]];
  }

  // Most formulas read nothing else, and the GPU idles while the host reads.
  Buffer LogpOf(const DeviceArray<RowStats>& stats, int64_t rows) const {
    const Tensor logp = Allocated(in_.backend, {DType::kF32, {rows, 1}});
    CopyRows(in_.backend, MatrixOf(logp), LogpColumn(stats.data(), rows));
    return logp.owner;
  }

  static int64_t ScoreBytes(const BoundModel& model) {
    const int64_t vocab = model.weight.rows;
    return model.row_bytes() + (model.fused != nullptr ? model.fused->ScratchPerRow(vocab)
                                                       : Scratch::Bytes(DType::kF32, 1, vocab));
  }

  static int64_t BestRows(const BoundModel& model) {
    return model.fused != nullptr ? model.backend.profile().fused_rows
                                  : model.backend.profile().blas_rows;
  }

  DeviceArray<RowStats> Enqueue(const BoundModel& model, RowRange rows, int64_t block_rows,
                                const DeviceArray<int32_t>& all_targets, const Kept& kept) const {
    RowView view = model.Rows(rows);
    DeviceArray<RowStats> all_stats(in_.backend, rows.size());
    for (int64_t first = 0; first < rows.size(); first += block_rows) {
      in_.context.CheckInterrupt();
      const Matrix x = view.Block(first, std::min(block_rows, rows.size() - first));
      const Kept out = kept.Rows(first, x.rows);
      const int32_t* targets = all_targets.from(first);
      RowStats* stats = all_stats.from(first);
      if (model.fused != nullptr) {
        model.fused->Score(x, model.weight, model.options, targets, stats, out, model.communicator);
      } else {
        const Scratch products = model.Products(x, 0, model.weight.rows, out.first);
        RunAcross(model.communicator, in_.backend,
                  ScoreLogits{products, model.options, targets, stats, out});
      }
      if (in_.backend.Truncates(x.dtype)) {
        RunAcross(model.communicator, in_.backend,
                  RefineRows{x, model.weight.stored, model.options, targets, stats});
      }
    }
    if (model.whole_bias) {
      const DeviceArray<int32_t> tokens(
          in_.backend, std::span(in_.task.targets).subspan(rows.begin, rows.size()));
      in_.backend.Run(UnmaskTargets{rows.size(), model.whole_bias, model.options.transform,
                                    tokens.data(), all_stats.data()});
    }
    return all_stats;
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

  // Divides all coefficients by one unit, so that M fits a 16-bit type.
  Factors Normalise(std::vector<Coefficients>& all) const {
    float heaviest = in_.task.class_weights.empty() ? 1 : 0;
    for (const float weight : in_.task.class_weights) heaviest = MaxFinite(heaviest, weight);
    float largest = 0;
    for (const Coefficients& k : all) {
      largest = MaxFinite(MaxFinite(largest, k.entry),
                          std::fabs(k.a) + std::fabs(k.b) + std::fabs(k.c) * heaviest);
    }
    const float unit = UnitFor(largest);
    Factors factors{std::vector(all.size(), unit), std::vector(all.size(), unit)};
    for (Coefficients& k : all) {
      const float rounded = RoundTo(policy_.weight.dtype, k.entry / unit);
      factors.residual.push_back(k.entry - rounded * unit);
      factors.targets.push_back(k.target);
      k = {k.top, k.a / unit, k.b / unit, k.c / unit, rounded, k.target};
    }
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
                       model.options.transform);
}

std::unique_ptr<Scorer> MakeSoftmaxScorer(const ScorerInputs& inputs) {
  return std::make_unique<SoftmaxScorer>(inputs);
}

}  // namespace lossd
