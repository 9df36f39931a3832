#include "engine/losses/sequences.h"

#include "base/fail.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {

SequenceLoss::SequenceLoss(const Settings& settings, Inputs& inputs) : settings_(settings) {
  inputs.ReadSequences(task_);
  labels_ = inputs.Integers("target", task_.shape);
  if (settings.use_reference) {
    inputs.ReadOther(task_);
  } else {
    inputs.SkipOther("the loss uses no reference model");
  }
  inputs.ReadSequenceSums(task_);
  ranges_.resize(sequences());
  scored_.resize(sequences());
}

void SequenceLoss::AddSequence(int64_t sequence, const std::vector<int64_t>* nll_labels,
                               const std::string& nll_name) {
  const int64_t begin = task_.rows();
  const std::vector<int64_t>& offsets = task_.sequence_offsets;
  for (int64_t at = offsets[sequence]; at < offsets[sequence + 1]; ++at) {
    const bool scored = labels_[at] != settings_.ignore_index;
    const bool nll = nll_labels != nullptr && (*nll_labels)[at] != settings_.ignore_index;
    const bool same = nll && (*nll_labels)[at] == labels_[at];
    if (scored) {
      AddRow(task_, at, labels_[at], "target");
      uses_.push_back({true, same});
      ++scored_[sequence];
    }
    if (nll && !same) {
      AddRow(task_, at, (*nll_labels)[at], nll_name);
      uses_.push_back({false, true});
    }
    nll_rows_ += nll ? 1 : 0;
  }
  ranges_[sequence] = {begin, task_.rows()};
}

double SequenceLoss::Score(const std::vector<float>& logp, int64_t sequence) const {
  double sum = 0;
  for (int64_t row = ranges_[sequence].begin; row < ranges_[sequence].end; ++row) {
    if (uses_[row].score) sum += logp[row];
  }
  return sum / ScoreDivisor(sequence);
}

Dual SequenceLoss::Reward(Dual score, const Scores& scores, int64_t sequence) const {
  return settings_.beta * (score - (task_.other ? Score(scores.reference_logp, sequence) : 0));
}

double SequenceLoss::Nll(const Scores& scores) const {
  return SumOverRows([&](int64_t row) { return uses_[row].nll ? -scores.logp[row] : 0; }) /
         AtLeastOne(nll_rows_);
}

void SequenceLoss::SetSequenceGrads(int64_t sequence, double of_score, double of_nll,
                                    std::span<RowGrad> grads) const {
  const double in_score = of_score / ScoreDivisor(sequence);
  const double in_nll = -of_nll / AtLeastOne(nll_rows_);
  for (int64_t row = ranges_[sequence].begin; row < ranges_[sequence].end; ++row) {
    grads[row].logp = (uses_[row].score ? in_score : 0) + (uses_[row].nll ? in_nll : 0);
  }
}

PairedLoss::PairedLoss(const Settings& settings, bool with_nll, double alpha, Inputs& inputs,
                       const std::string& nll_labels)
    : SequenceLoss(settings, inputs), alpha_(alpha) {
  if (sequences() % 2 != 0) {
    const bool packed = inputs.Has(kOffsetsInput);
    Refuse("{}: got {}{}, want an even number: chosen sequences, then rejected ones",
           packed ? kOffsetsInput : "_input.shape[0]", sequences(), packed ? " sequences" : "");
  }
  task_.AddOutputs({"nll_loss", "chosen_logits_mean", "rejected_logits_mean"});
  task_.AddOutputs({"chosen_logps", "rejected_logps", "chosen_rewards", "rejected_rewards"},
                   {pairs()});
  const auto own_labels =
      nll_labels == "target" ? std::vector<int64_t>() : inputs.Integers(nll_labels, task_.shape);
  const auto* labels = nll_labels == "target" ? &labels_ : &own_labels;
  for (int64_t pair = 0; pair < pairs(); ++pair) {
    AddSequence(pair, with_nll ? labels : nullptr, nll_labels);
    AddSequence(pairs() + pair);
    task_.group_ends.push_back(task_.rows());
  }
}

PairedLoss::Pair PairedLoss::PairAt(const Scores& scores, int64_t index) const {
  const Dual chosen(Score(scores.logp, index), 1, 0);
  const Dual rejected(Score(scores.logp, pairs() + index), 0, 1);
  return {chosen, rejected, Reward(chosen, scores, index),
          Reward(rejected, scores, pairs() + index)};
}

TensorMap PairedLoss::Outputs(const Scores& scores) const {
  std::map<std::string, std::vector<double>> by_pair = {{"chosen_logps", {}},
                                                        {"rejected_logps", {}},
                                                        {"chosen_rewards", {}},
                                                        {"rejected_rewards", {}}};
  double terms = 0;
  double chosen_logits = 0;
  double rejected_logits = 0;
  for (int64_t index = 0; index < pairs(); ++index) {
    const Pair pair = PairAt(scores, index);
    terms += Term(pair).value;
    by_pair["chosen_logps"].push_back(pair.chosen_score.value);
    by_pair["rejected_logps"].push_back(pair.rejected_score.value);
    by_pair["chosen_rewards"].push_back(pair.chosen_reward.value);
    by_pair["rejected_rewards"].push_back(pair.rejected_reward.value);
    chosen_logits += LogitSum(scores, index);
    rejected_logits += LogitSum(scores, pairs() + index);
  }
  const double chosen_positions = task_.sequence_offsets[pairs()];
  const double rejected_positions = task_.sequence_offsets.back() - chosen_positions;
  const auto mean = [&](double logits, double positions) {
    return Scalar(logits / AtLeastOne(positions * task_.model.vocab));
  };
  const double nll = Nll(scores);
  TensorMap outputs = {{"loss", Scalar(terms / AtLeastOne(pairs()) + alpha_ * nll)},
                       {"nll_loss", Scalar(nll)},
                       {"chosen_logits_mean", mean(chosen_logits, chosen_positions)},
                       {"rejected_logits_mean", mean(rejected_logits, rejected_positions)}};
  for (const auto& [name, values] : by_pair) {
    outputs[name] = HostTensor(DType::kF32, {pairs()}, values);
  }
  return outputs;
}

void PairedLoss::Differentiate(const std::string& /*output*/, RowRange rows, const Scores& scores,
                               std::span<RowGrad> grads) const {
  for (int64_t index = 0; index < pairs(); ++index) {
    if (!Holds(rows, index) || !Holds(rows, pairs() + index)) continue;
    const Dual term = Term(PairAt(scores, index)) / pairs();
    SetSequenceGrads(index, term.first, alpha_, grads);
    SetSequenceGrads(pairs() + index, term.second, 0, grads);
  }
}

v1::Training PairedLoss::Observe(const Scores& scores) const {
  v1::Training training = Loss::Observe(scores);
  if (training.tokens() == 0) return training;
  double margins = 0;
  double wins = 0;
  for (int64_t index = 0; index < pairs(); ++index) {
    const double margin = PairAt(scores, index).margin().value;
    margins += margin;
    wins += margin > 0 ? 1 : 0;
  }
  training.set_examples(pairs());
  training.mutable_means()->set_margin(margins / pairs());
  training.mutable_means()->set_accuracy(wins / pairs());
  return training;
}

}  // namespace lossd
