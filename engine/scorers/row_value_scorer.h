// What the scorers of distillation share. Their kernels reduce a row to one value, and form that
// value's whole gradient from the fp32 logits, so a RowGrad is just a factor on it.
#pragma once

#include "base/fail.h"
#include "engine/scorers/scorer.h"

namespace lossd {

class RowValueScorer : public Scorer {
 public:
  const BoundModel& model() const override { return student_; }
  const char* kernels() const override { return in_.backend.name(); }

  // Logits that are not finite need not show in the statistics.
  bool IsFinite(int32_t /*row*/) const override { return false; }
  bool KeptServes(int32_t /*row*/, const RowGrad& /*grad*/) const override { return true; }
  bool Rewrites(const Selection& /*selection*/) const override { return false; }

  Factors Complete(const Selection& selection, const Kept& /*kept*/, int64_t /*served*/,
                   int64_t /*block_rows*/) override {
    return *HiddenFactors(selection);
  }

  std::optional<Factors> HiddenFactors(const Selection& selection) const override {
    std::vector<float> factors(selection.size());
    for (int64_t i = 0; i < selection.size(); ++i) {
      factors[i] = selection.grads[i].value * in_.scores.distil[selection.rows[i]].kept_scale;
    }
    return Factors{factors, factors};
  }

 protected:
  explicit RowValueScorer(const ScorerInputs& in)
      : in_(in), student_(in.task.model, in.task, in.tensors, in.backend, Unfused(), in.context) {
    if (in.settings.kernels == v1::Execution::FUSED) {
      Refuse("execution.kernels: got FUSED, want BLAS or BEST for distillation");
    }
  }

  GemmSettings Unfused() const {
    GemmSettings settings = in_.settings;
    settings.kernels = v1::Execution::BLAS;
    return settings;
  }

  // The result of Score, whose kernels write `stats`.
  Pending ResultsOf(RowRange rows, const DeviceArray<DistilStats>& stats) const {
    in_.scores.distil.resize(in_.task.rows());
    Pending pending;
    pending.Add(stats.buffer(), std::span(in_.scores.distil).subspan(rows.begin, rows.size()));
    return pending;
  }

  // What a tile kernel reads of a selection's rows. Its `scales` leave the power of two in
  // `factors` to the GEMMs.
  struct TileInputs {
    Factors factors;
    DeviceArray<DistilStats> stats;
    DeviceArray<float> scales;
  };

  TileInputs TileInputsOf(const Selection& selection) const {
    std::vector<DistilStats> stats;
    std::vector<float> scales;
    float largest = 0;
    for (int64_t i = 0; i < selection.size(); ++i) {
      stats.push_back(in_.scores.distil[selection.rows[i]]);
      scales.push_back(selection.grads[i].value);
      largest = MaxFinite(largest, scales.back() * stats.back().bound);
    }
    const float unit = UnitFor(largest);
    for (float& scale : scales) scale /= unit;
    const std::vector units(selection.size(), unit);
    return {{units, units}, DeviceArray(in_.backend, stats), DeviceArray(in_.backend, scales)};
  }

  ScorerInputs in_;
  BoundModel student_;
};

// For a teacher that is a given matrix of probabilities.
std::unique_ptr<Scorer> MakeSoftLabelScorer(const ScorerInputs& inputs);

}  // namespace lossd
