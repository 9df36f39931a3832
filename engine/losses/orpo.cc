// Odds-ratio preference optimisation.

#include "engine/losses/registry.h"
#include "engine/losses/sequences.h"

namespace lossd {
namespace {

// ln(p / (1 - p)) for p = e^score, held below 1.
Dual LogOdds(Dual score) {
  constexpr double kHighest = -1e-7;
  const Dual c = score.value > kHighest ? kHighest : score;
  const double rest = -std::expm1(c.value);
  return c.Chain(c.value - std::log(rest), 1 / rest);
}

class Orpo : public PairedLoss {
 public:
  static void Check(const v1::OrpoOptions& /*options*/, Warnings& /*warnings*/) {}

  Orpo(const v1::OrpoOptions& options, Inputs& inputs)
      : PairedLoss(
            {options.ignore_index(), options.beta(), true}, options.compute_nll_loss(), 1, inputs,
            options.compute_nll_loss() && inputs.Has("nll_target") ? "nll_target" : "target") {
    task_.AddOutputs({"log_odds_ratio", "log_odds_chosen"});
    if (!options.compute_nll_loss()) inputs.Skip({"nll_target"}, "compute_nll_loss is false");
  }

  TensorMap Outputs(const Scores& scores) const override {
    double ratio = 0;
    double odds = 0;
    for (int64_t index = 0; index < pairs(); ++index) {
      const Dual y = Gap(PairAt(scores, index));
      ratio -= Softplus(-y).value;
      odds += y.value;
    }
    TensorMap outputs = PairedLoss::Outputs(scores);
    outputs["log_odds_ratio"] = Scalar(ratio / AtLeastOne(pairs()));
    outputs["log_odds_chosen"] = Scalar(odds / AtLeastOne(pairs()));
    return outputs;
  }

 private:
  static Dual Gap(const Pair& pair) {
    return LogOdds(pair.chosen_score) - LogOdds(pair.rejected_score);
  }

  Dual Term(const Pair& pair) const override { return settings_.beta * Softplus(-Gap(pair)); }
};

}  // namespace

const LossKind kinds::kOrpo = KindOf<Orpo, &v1::Loss::orpo>();

}  // namespace lossd
