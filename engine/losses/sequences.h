// What the preference losses share: each sequence's score is the sum or mean of its logp.
#pragma once

#include "engine/losses/dual.h"
#include "engine/losses/inputs.h"

namespace lossd {

class SequenceLoss : public Loss {
 public:
  static Roles Declare(const google::protobuf::Message& /*options*/) {
    return {
        .model = {"_input", "lin_weight", "bias"},
        .other = {"ref_input", "ref_weight", "ref_bias"},
        .sequences = {.by_token = {"target", "nll_target"}, .common = {"preference_labels", "kl"}}};
  }

 protected:
  struct Settings {
    int64_t ignore_index;
    double beta;
    bool average;
    bool use_reference = false;
  };

  SequenceLoss(const Settings& settings, Inputs& inputs);

  int64_t sequences() const { return task_.sequences(); }

  // Appends a sequence's rows, in the order in which the subclass wants them grouped.
  // `nll_labels` are those of the NLL term, or null if the sequence has none.
  void AddSequence(int64_t sequence, const std::vector<int64_t>* nll_labels = nullptr,
                   const std::string& nll_name = "target");

  double Score(const std::vector<float>& logp, int64_t sequence) const;
  // `score` is the policy's.
  Dual Reward(Dual score, const Scores& scores, int64_t sequence) const;
  // -sum logp / n over the rows of the NLL term.
  double Nll(const Scores& scores) const;

  bool Holds(RowRange rows, int64_t sequence) const {
    return ranges_[sequence].begin >= rows.begin && ranges_[sequence].end <= rows.end;
  }
  // Seeds a sequence from the derivatives with respect to its score and to the NLL term.
  void SetSequenceGrads(int64_t sequence, double of_score, double of_nll,
                        std::span<RowGrad> grads) const;

  const Settings settings_;
  std::vector<int64_t> labels_;

 private:
  struct Use {
    bool score;
    bool nll;
  };

  double ScoreDivisor(int64_t sequence) const {
    return settings_.average ? AtLeastOne(scored_[sequence]) : 1;
  }

  std::vector<Use> uses_;  // by row
  std::vector<RowRange> ranges_;
  std::vector<int64_t> scored_;
  int64_t nll_rows_ = 0;
};

// Sequence i < B / 2 is chosen, and is compared with the rejected sequence B / 2 + i.
class PairedLoss : public SequenceLoss {
 public:
  TensorMap Outputs(const Scores& scores) const override;
  void Differentiate(const std::string& output, RowRange rows, const Scores& scores,
                     std::span<RowGrad> grads) const override;
  v1::Training Observe(const Scores& scores) const override;

 protected:
  // Differentiable with respect to the two scores.
  struct Pair {
    Dual chosen_score;
    Dual rejected_score;
    Dual chosen_reward;
    Dual rejected_reward;

    Dual margin() const { return chosen_reward - rejected_reward; }
  };

  // `alpha` weighs the NLL term, if there is one. `nll_labels` names the input that labels it.
  PairedLoss(const Settings& settings, bool with_nll, double alpha, Inputs& inputs,
             const std::string& nll_labels = "target");

  virtual Dual Term(const Pair& pair) const = 0;

  int64_t pairs() const { return sequences() / 2; }
  Pair PairAt(const Scores& scores, int64_t index) const;

 private:
  double alpha_;
};

}  // namespace lossd
