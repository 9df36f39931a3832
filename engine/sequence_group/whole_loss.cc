#include "engine/sequence_group/whole_loss.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/losses/bad_step.h"
#include "engine/losses/registry.h"
#include "engine/losses/scores_only.h"
#include "kernels/arrays.h"

namespace lossd {

using namespace score_names;  // NOLINT(google-build-using-namespace)

TensorMap ScoreGradients::Upstream(const TensorMap& of_loss, const Placement& placement) const {
  for (const auto& [name, tensor] : of_loss) {
    if (name != "loss") Refuse("upstream: got '{}', want an output that has a gradient", name);
    if (!tensor.shape.empty() || tensor.packed_rows) {
      Refuse("upstream['loss'].shape: got {}, want [], not packed", Describe(tensor.shape));
    }
    if (!tensor.device.is_cpu() && tensor.device != placement.device) {
      Refuse("upstream['loss']: got a tensor on {}, want {}", tensor.device.name(),
             placement.device.name());
    }
  }
  if (of_loss.empty()) return {};
  const double factor = Convert<double>(OnHost(*OpenBackend(placement), of_loss.at("loss")))[0];
  TensorMap upstream;
  for (const auto& [name, unit] : unit_) {
    const Tensor& scaled = upstream[name] = HostTensor(DType::kF32, unit.shape);
    std::ranges::transform(unit.values<float>(), scaled.values<float>().begin(),
                           [&](float value) { return static_cast<float>(value * factor); });
  }
  return upstream;
}

WholeLoss::WholeLoss(std::span<const std::string> shares)
    : joined_(shares), loss_(MakeLoss(joined_.loss, joined_.inputs, *OpenBackend({})).loss) {
  FillScores();
  outputs_ = loss_->Outputs(scores_);
  Inspect(*loss_, outputs_, scores_);
  if (scores_.bad) LocateBadStep();
  if (!joined_.wants_gradients) return;

  const Task& task = loss_->task();
  std::vector<RowGrad> grads(task.rows());
  loss_->Differentiate("loss", {0, task.rows()}, scores_, grads);
  of_logp_.resize(Elements(task.shape));
  if (joined_.scores.contains(kSecondLogp)) of_second_logp_.resize(of_logp_.size());
  for (int64_t row = 0; row < task.rows(); ++row) {
    (task.RepeatsPosition(row) ? of_second_logp_ : of_logp_)[task.positions[row]] = grads[row].logp;
  }
}

void WholeLoss::FillScores() {
  const auto values = [&](const char* name) {
    const auto found = joined_.scores.find(name);
    return found != joined_.scores.end() ? found->second.values<double>() : std::span<double>();
  };
  const std::span<double> first = values(kLogp);
  const std::span<double> second = values(kSecondLogp);
  const std::span<double> entropy = values(kEntropy);
  const std::span<double> reference = values(kReferenceLogp);
  const Task& task = loss_->task();
  scores_.stats.resize(task.rows());
  for (int64_t row = 0; row < task.rows(); ++row) {
    const int32_t at = task.positions[row];
    scores_.logp.push_back((task.RepeatsPosition(row) ? second : first)[at]);
    scores_.stats[row].entropy = entropy[at];
    if (task.other) scores_.reference_logp.push_back(reference[at]);
  }
  // These include the bias.
  const std::span<double> sums = values(kLogitSums);
  scores_.product_sums.assign(sums.begin(), sums.end());
}

void WholeLoss::LocateBadStep() {
  v1::BadStep& step = bad_step_.emplace(Locate(loss_->task(), *scores_.bad));
  if (step.sequence() < 0) return;
  const auto length_on = [&](int64_t rank) {
    const std::vector<int64_t>& offsets = joined_.ranks[rank].offsets;
    return offsets[step.sequence() + 1] - offsets[step.sequence()];
  };
  for (; step.position() >= length_on(bad_rank_); ++bad_rank_) {
    step.set_position(step.position() - length_on(bad_rank_));
  }
}

ScoreGradients WholeLoss::GradientsOf(int64_t rank) const {
  const JoinedShares::Rank& own = joined_.ranks[rank];
  const auto part_of = [&](const std::vector<float>& whole) {
    Tensor part = HostTensor(DType::kF32, own.shape);
    for (size_t sequence = 0; sequence < own.starts.size(); ++sequence) {
      std::copy_n(whole.begin() + own.starts[sequence],
                  own.offsets[sequence + 1] - own.offsets[sequence],
                  part.values<float>().begin() + own.offsets[sequence]);
    }
    return part;
  };
  TensorMap unit = {{kLogp, part_of(of_logp_)}};
  if (own.has_second_logp) unit[kSecondLogp] = part_of(of_second_logp_);
  return ScoreGradients(std::move(unit));
}

std::optional<v1::Training> WholeLoss::TrainingOf(int64_t rank) const {
  // The log line of a bad step names the trainer's rank that reports it.
  const auto& ranks = joined_.ranks;
  const int64_t reporter =
      ranks[bad_rank_].served
          ? bad_rank_
          : std::ranges::find(ranks, true, &JoinedShares::Rank::served) - ranks.begin();
  if (rank != reporter) return std::nullopt;
  v1::Training training = loss_->Observe(scores_);
  training.set_evaluation(!joined_.wants_gradients);
  if (bad_step_) *training.mutable_bad_step() = *bad_step_;
  return training;
}

std::string WholeLoss::BadStepOf(int64_t rank) const {
  return bad_step_ && rank == bad_rank_ ? Summary(*bad_step_) : "";
}

}  // namespace lossd
