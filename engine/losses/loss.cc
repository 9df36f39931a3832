#include "engine/losses/loss.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "lossd/v1/telemetry.pb.h"

namespace lossd {

std::vector<int32_t> Task::LivePositions() const {
  std::vector<int32_t> live = positions;
  if (!std::is_sorted(live.begin(), live.end())) std::sort(live.begin(), live.end());
  live.erase(std::unique(live.begin(), live.end()), live.end());
  return live;
}

int64_t Task::SequenceOf(int32_t position) const {
  return std::ranges::upper_bound(sequence_offsets, position) - sequence_offsets.begin() - 1;
}

std::vector<int64_t> EvenOffsets(int64_t sequences, int64_t length) {
  std::vector<int64_t> offsets(sequences + 1);
  for (int64_t sequence = 0; sequence <= sequences; ++sequence)
    offsets[sequence] = sequence * length;
  return offsets;
}

double Loss::LogitSum(const Scores& scores, int64_t sequence) const {
  const int64_t length = task_.sequence_offsets[sequence + 1] - task_.sequence_offsets[sequence];
  if (length == 0) return 0;  // even if the bias bans a token with -inf
  return scores.product_sums[sequence] + static_cast<double>(scores.bias_sum) * length;
}

v1::Training Loss::Observe(const Scores& scores) const {
  if (task_.reduced()) return ObserveWith(Convert<double>(Outputs(scores).at("loss"))[0], scores);
  return {};
}

std::optional<BadValue> Loss::FindBadValue(const Scores& scores) const {
  const auto first = [](const char* quantity, const auto& rows, auto value_of) {
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const float value = value_of(rows[row]);
      if (!std::isfinite(value)) return std::optional<BadValue>({row, quantity, value});
    }
    return std::optional<BadValue>();
  };
  switch (task_.kind) {
    case Task::Kind::kSoftmax: {
      // The bias may ban a token. Its -inf is no fault as long as the trainer can still mask it.
      const bool may_be_banned = !task_.outputs.contains("loss");
      const auto checked = [=](float logp) { return may_be_banned && logp < 0 ? 0 : logp; };
      const auto bad = first("logp", scores.logp, checked);
      return bad ? bad : first("reference_logp", scores.reference_logp, checked);
    }
    case Task::Kind::kDistil: {
      const auto bad = first("soft_loss", scores.distil, std::mem_fn(&DistilStats::soft));
      if (bad || !task_.distillation.hard || task_.distillation.hard_weight == 0) return bad;
      return first("hard_loss", scores.distil, std::mem_fn(&DistilStats::hard));
    }
    case Task::Kind::kLogits:
      return first("logp", scores.stats, std::mem_fn(&RowStats::logp));
    default:
      return first("loss", scores.sums, std::identity());
  }
}

v1::Training Loss::ObserveWith(double loss, const Scores& scores) const {
  v1::Training training;
  if (task_.rows() == 0) return training;
  const bool distils = !scores.distil.empty() && !task_.distillation.cosine;
  int64_t tokens = 0;
  double entropy = 0;
  for (int64_t row = 0; row < task_.rows(); ++row) {
    if (task_.RepeatsPosition(row)) continue;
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
