#include "engine/losses/loss.h"

#include <algorithm>
#include <cmath>

#include "lossd/v1/telemetry.pb.h"

namespace lossd {

std::vector<int32_t> Task::LivePositions() const {
  std::vector<int32_t> live = positions;
  if (!std::is_sorted(live.begin(), live.end())) std::sort(live.begin(), live.end());
  live.erase(std::unique(live.begin(), live.end()), live.end());
  return live;
}

v1::Training Loss::Observe(const Scores& scores) const {
  if (task_.reduced()) return ObserveWith(Convert<double>(Outputs(scores).at("loss"))[0], scores);
  // A log-probability of -inf is no fault: the bias may ban a token.
  v1::Training training;
  training.set_non_finite(
      std::ranges::any_of(scores.logp, [](float logp) { return std::isnan(logp); }) ||
      std::ranges::any_of(scores.distil, [](const auto& row) { return !std::isfinite(row.soft); }));
  return training;
}

v1::Training Loss::ObserveWith(double loss, const Scores& scores) const {
  v1::Training training;
  if (task_.rows() == 0) return training;
  const bool distils = !scores.distil.empty() && !task_.distillation.cosine;
  int64_t tokens = 0;
  double entropy = 0;
  for (int64_t row = 0; row < task_.rows(); ++row) {
    if (row > 0 && task_.positions[row] == task_.positions[row - 1]) continue;
    ++tokens;
    if (distils) entropy += scores.distil[row].entropy;
    if (!scores.stats.empty()) entropy += scores.stats[row].entropy;
  }
  training.set_tokens(tokens);
  training.mutable_means()->set_loss(loss);
  if (distils || !scores.stats.empty()) training.mutable_means()->set_entropy(entropy / tokens);
  return training;
}

}  // namespace lossd
