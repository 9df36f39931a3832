// Kahneman-Tversky optimisation: each sequence is judged alone.

#include <algorithm>

#include "engine/losses/registry.h"
#include "engine/losses/sequences.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {
namespace {

class Kto : public SequenceLoss {
 public:
  static void Check(const v1::KtoOptions& /*options*/, Warnings& /*warnings*/) {}

  Kto(const v1::KtoOptions& options, Inputs& inputs)
      : SequenceLoss({options.ignore_index(), options.beta(), options.average_log_prob(),
                      options.use_ref_model()},
                     inputs),
        chosen_(inputs.Numbers("preference_labels", {{sequences()}})) {
    task_.AddOutputs({"chosen_logps_sum", "chosen_logits_sum", "chosen_rewards_sum",
                      "rejected_logps_sum", "rejected_logits_sum", "rejected_rewards_sum"});
    if (inputs.Has("kl")) kl_ = inputs.Spread("kl", {sequences()}, {{}, {1}, {sequences()}});
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      AddSequence(sequence);
      task_.group_ends.push_back(task_.rows());
    }
  }

  TensorMap Outputs(const Scores& scores) const override {
    std::map<std::string, double> sums = {{"loss", 0}};
    for (const bool chosen : {true, false}) {
      const std::string side = chosen ? "chosen_" : "rejected_";
      double& logps = sums[side + "logps_sum"];
      double& logits = sums[side + "logits_sum"];
      double& rewards = sums[side + "rewards_sum"];
      for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
        if ((chosen_[sequence] != 0) != chosen) continue;
        const double score = Score(scores.logp, sequence);
        logps += score;
        logits += LogitSum(scores, sequence);
        rewards += Reward(score, scores, sequence).value;
        sums["loss"] += Term(score, scores, sequence).value;
      }
    }
    TensorMap outputs;
    for (const auto& [name, sum] : sums) outputs[name] = Scalar(sum);
    return outputs;
  }

  void Differentiate(const std::string& /*output*/, RowRange rows, const Scores& scores,
                     std::span<RowGrad> grads) const override {
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      if (!Holds(rows, sequence)) continue;
      const Dual score(Score(scores.logp, sequence), 1, 0);
      SetSequenceGrads(sequence, Term(score, scores, sequence).first, 0, grads);
    }
  }

  // There are no pairs, so the margin is between the two sides' mean rewards.
  v1::Training Observe(const Scores& scores) const override {
    v1::Training training = Loss::Observe(scores);
    if (training.tokens() == 0) return training;
    training.set_examples(sequences());
    const double rejected = std::count(chosen_.begin(), chosen_.end(), 0.0);
    if (rejected == 0 || rejected == sequences()) return training;
    double margin = 0;
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      const double reward = Reward(Score(scores.logp, sequence), scores, sequence).value;
      margin += chosen_[sequence] != 0 ? reward / (sequences() - rejected) : -reward / rejected;
    }
    training.mutable_means()->set_margin(margin);
    return training;
  }

 private:
  Dual Term(Dual score, const Scores& scores, int64_t sequence) const {
    const Dual x = Reward(score, scores, sequence) - settings_.beta * kl_[sequence];
    return Sigmoid(chosen_[sequence] != 0 ? -x : x) / sequences();
  }

  std::vector<double> chosen_;
  Broadcast kl_;
};

}  // namespace

const LossKind kinds::kKto = KindOf<Kto, &v1::Loss::kto>();

}  // namespace lossd
