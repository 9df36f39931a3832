// REINFORCE less the score that is expected under the sampler, which removes the drift that a
// mismatch between sampler and policy causes. docs/losses.md has the formula.
//
// p is the policy's probability and q the sampler's. The sampler gives only its top-k tokens, so
// the rest of its distribution is taken to be a multiple of the policy's.

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "engine/losses/given_top_k.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {
namespace {

using Options = v1::ScoreCenteringOptions;
using Correction = v1::ImportanceCorrection;

constexpr double kLargestLogRatio = 20;
// Under the sign PPO, the highest ratio that a negative advantage may have.
constexpr double kDualClip = 3;
// Lies under the ratio of the two models' rests in the metric kl_head.
constexpr double kLeastRestRatio = 1e-9;

class ScoreCentering : public Loss {
 public:
  static Roles Declare(const Options& /*options*/) {
    return {{"_input", "lin_weight", "bias"}, {}, "temperature"};
  }

  static void Check(const Options& options, Warnings& /*warnings*/) {
    RequirePositive("eps", options.eps());
    const Correction& band = options.correction();
    RequirePositive("correction.high", band.high());
    if (!(band.low() >= 0 && band.low() <= band.high() && std::isfinite(band.low()))) {
      Refuse("correction.low: got {}, want a finite number in [0, {}]", band.low(), band.high());
    }
  }

  ScoreCentering(const Options& options, Inputs& inputs) : options_(options) {
    inputs.ReadModel(task_, 3);
    AddUnmaskedRows(task_, inputs, "attention_mask", "selected_token_ids");
    const Shape& grid = task_.shape;
    inputs.Get("attention_mask", {grid});  // which AddUnmaskedRows lets be missing
    advantages_ = inputs.Spread("advantages", grid, {{grid[0]}, {grid[0], 1}, grid});
    sampler_logp_ = inputs.Spread("sampler_token_logps", grid, {grid});
    sampler_ = GivenTopK(task_, inputs, "sampler_topk_ids", "sampler_topk_logps");
    const std::string items = "num_items_in_batch";
    share_ = 1 / AtLeastOne(inputs.Has(items) ? inputs.Numbers(items, {{}, {1}})[0] : task_.rows());
    task_.all_stats = true;
    task_.AddOutputs({"entropy", "kl_head", "frac_masked"});
  }

  TensorMap Outputs(const Scores& scores) const override {
    const Terms sums = SumsOf(scores);
    const double tokens = AtLeastOne(task_.rows());
    const double entropy = SumOverRows([&](int64_t row) { return scores.stats[row].entropy; });
    return {{"loss", Scalar(share_ * sums.loss)},
            {"entropy", Scalar(entropy / tokens)},
            {"kl_head", Scalar(sums.kl / tokens)},
            {"frac_masked", Scalar(sums.dropped / tokens)}};
  }

  void Differentiate(const std::string& /*output*/, RowRange rows, const Scores& scores,
                     std::span<RowGrad> grads) const override {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const double factor = share_ * AdvantageOf(row);
      grads[row].logp = -factor * WeightOf(row, scores);
      if (options_.score_center()) grads[row].scores = factor;
    }
  }

  void DifferentiateScores(int64_t row, const Scores& scores,
                           std::span<float> grads) const override {
    const std::span<const float> own = sampler_.OwnLogp(row, scores);
    const double alpha = Mass(row, 1, RestRatioOf(row, scores));
    std::ranges::fill(grads, 0.0f);
    for (const auto& entry : sampler_.EntriesOf(row)) {
      grads[entry.slot] = Residual(row, own[entry.slot], entry.prob, alpha);
    }
  }

  // Over its own tokens, so that steps of any size can be averaged.
  v1::Training Observe(const Scores& scores) const override {
    return ObserveWith(SumsOf(scores).loss / AtLeastOne(task_.rows()), scores);
  }

  std::optional<BadValue> FindBadValue(const Scores& scores) const override {
    if (const auto bad = Loss::FindBadValue(scores)) return bad;
    for (int64_t row = 0; row < task_.rows(); ++row) {
      if (!std::isfinite(AdvantageOf(row))) return BadValue{row, "advantages", AdvantageOf(row)};
      if (std::isnan(sampler_logp_[task_.positions[row]])) {
        return BadValue{row, "sampler_token_logps", NAN};
      }
      if (std::isnan(sampler_.RestOf(row))) return BadValue{row, "sampler_topk_logps", NAN};
    }
    return std::nullopt;
  }

 private:
  struct Terms {
    double loss = 0;
    double kl = 0;
    double dropped = 0;
  };

  double AdvantageOf(int64_t row) const { return advantages_[task_.positions[row]]; }

  // q * w(p / q): how often the sampler draws a token, times the weight that it then gets.
  double Mass(int64_t row, double p, double q) const {
    if (!options_.has_correction() || q == 0) return q;
    if (std::isnan(p + q)) return NAN;
    const Correction& band = options_.correction();
    double low = band.low();
    double high = band.high();
    // PPO stops only what moves the policy further from the sampler.
    if (band.sign() == Correction::PPO && AdvantageOf(row) >= 0) low = 0;
    if (band.sign() == Correction::PPO && AdvantageOf(row) < 0) high = kDualClip;
    if (p >= low * q && p <= high * q) return p;
    return band.outside() == Correction::CLAMP ? std::clamp(p, band.low() * q, band.high() * q) : 0;
  }

  // The sampled token's importance weight.
  double WeightOf(int64_t row, const Scores& scores) const {
    const double log_ratio = scores.logp[row] - sampler_logp_[task_.positions[row]];
    return Mass(row, std::exp(std::clamp(log_ratio, -kLargestLogRatio, kLargestLogRatio)), 1);
  }

  // q / p outside the sampler's top-k tokens.
  double RestRatioOf(int64_t row, const Scores& scores) const {
    return std::max(sampler_.RestOf(row), 0.0) /
           std::max(std::exp(double{scores.rest_logp[row]}), options_.eps());
  }

  // What a top-k token's mass has beyond alpha * p, whose expected score is 0.
  double Residual(int64_t row, double logp, double q, double alpha) const {
    const double p = std::exp(logp);
    return Mass(row, p, q) - alpha * p;
  }

  Terms SumsOf(const Scores& scores) const {
    Terms sums;
    for (int64_t row = 0; row < task_.rows(); ++row) {
      const std::span<const float> own = sampler_.OwnLogp(row, scores);
      const double weight = WeightOf(row, scores);
      const double rest_ratio = RestRatioOf(row, scores);
      const double alpha = Mass(row, 1, rest_ratio);
      double expected = -alpha * scores.stats[row].entropy;
      for (const auto& entry : sampler_.EntriesOf(row)) {
        const double logp = own[entry.slot];
        // A token that either model bans has a logarithm of -inf.
        const double residual = Residual(row, logp, entry.prob, alpha);
        if (residual != 0) expected += residual * logp;
        if (entry.prob != 0) sums.kl += entry.prob * (entry.logp - logp);
      }
      sums.kl += sampler_.RestOf(row) * std::log(std::max(rest_ratio, kLeastRestRatio));
      sums.loss -=
          AdvantageOf(row) * (weight * scores.logp[row] - (options_.score_center() ? expected : 0));
      sums.dropped += weight == 0 ? 1 : 0;
    }
    return sums;
  }

  Options options_;
  Broadcast advantages_;
  Broadcast sampler_logp_;
  GivenTopK sampler_;
  double share_;
};

}  // namespace

const LossKind kinds::kScoreCentering = KindOf<ScoreCentering, &v1::Loss::score_centering>();

}  // namespace lossd
