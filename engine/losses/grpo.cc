// GRPO and its relatives: a clipped policy-gradient term per token, plus a KL penalty.

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "engine/losses/dual.h"
#include "engine/losses/options.h"
#include "engine/losses/ratios.h"
#include "engine/losses/registry.h"
#include "engine/losses/sets.h"

namespace lossd {
namespace {

using Options = v1::GrpoOptions;

// One token's policy term, without the sampler's weight.
struct PolicyTerm {
  double value = 0;
  double of_log_ratio = 0;  // its derivative through the ratio
  double of_logp = 0;       // and through logp directly
  bool clipped = false;
};

PolicyTerm Clipped(const Options& options, double ratio, double advantage) {
  if (std::isnan(ratio) || std::isnan(advantage)) return {NAN, NAN};
  if (advantage == 0) return {};  // even if the ratio has overflowed
  const double low = 1 - options.epsilon_low();
  const double high = 1 + options.epsilon_high();
  const double capped = options.has_delta() ? std::min(ratio, options.delta()) : ratio;
  const double clamped = std::min(std::max(ratio, low), high);
  const double used = advantage > 0 ? std::min(capped, clamped) : std::max(capped, clamped);
  const double value = -used * advantage;
  return {value, used == ratio ? value : 0, 0, advantage > 0 ? ratio > high : ratio < low};
}

PolicyTerm Cispo(const Options& options, double ratio, double advantage, double logp) {
  const double slope = -std::min(ratio, options.epsilon_high()) * advantage;
  return {slope * logp, 0, slope, ratio > options.epsilon_high() && advantage > 0};
}

PolicyTerm Sapo(const Options& options, double ratio, double advantage) {
  const double t = advantage > 0 ? options.sapo_temperature_pos() : options.sapo_temperature_neg();
  const double gate = Sigmoid(t * (ratio - 1));
  const double bell = gate * Sigmoid(-t * (ratio - 1));
  return {-advantage * 4 / t * gate, bell == 0 ? 0 : -advantage * 4 * bell * ratio};
}

// `u` is the sequence's clamped log importance weight.
PolicyTerm Vespo(const Options& options, double u, double advantage, double logp) {
  const double k = advantage >= 0 ? options.vespo_k_pos() : options.vespo_k_neg();
  const double lambda = advantage >= 0 ? options.vespo_lambda_pos() : options.vespo_lambda_neg();
  const double slope = -std::exp(k * u - std::max(lambda, 1e-4) * std::expm1(u)) * advantage;
  return {slope * logp, 0, slope};
}

class Grpo : public Loss {
 public:
  static Roles Declare(const Options& /*options*/) {
    return {{"_input", "lin_weight", "bias"},
            {"ref_input", "ref_weight", "ref_bias"},
            "temperature",
            {.by_token = {"selected_token_ids", "attention_mask", "old_per_token_logps",
                          "ref_per_token_logps"},
             .by_token_or_sequence = {"advantages", "vllm_is_ratio"},
             .common = {"num_items_in_batch"},
             .scoring = {"support_ids"}}};
  }

  static void Check(const Options& options, Warnings& warnings) {
    const Options::LossType type = options.loss_type();
    const std::string name = Spelling(Options::LossType_Name(type));
    const bool clips = type != Options::CISPO && type != Options::SAPO && type != Options::VESPO;
    if (!clips && options.importance_sampling_level() == Options::SEQUENCE) {
      Refuse("importance_sampling_level: got 'sequence', want 'token' with loss_type '{}'", name);
    }
    if (type == Options::DR_GRPO && options.max_completion_length() <= 0) {
      Refuse("max_completion_length: got {}, want a number above 0 with loss_type 'dr_grpo'",
             options.has_max_completion_length() ? std::to_string(options.max_completion_length())
                                                 : "nothing");
    }
    if (options.has_delta()) RequirePositive("delta", options.delta());
    RequirePositive("sapo_temperature_pos", options.sapo_temperature_pos());
    RequirePositive("sapo_temperature_neg", options.sapo_temperature_neg());

    std::vector<std::string> unread;
    const auto unless = [&](bool read, std::initializer_list<const char*> fields) {
      if (!read) unread.insert(unread.end(), fields.begin(), fields.end());
    };
    unless(clips, {"epsilon_low", "delta"});
    unless(clips || type == Options::CISPO, {"epsilon_high"});
    unless(type == Options::DR_GRPO, {"max_completion_length"});
    unless(type == Options::SAPO, {"sapo_temperature_pos", "sapo_temperature_neg"});
    unless(type == Options::VESPO,
           {"vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"});
    WarnUnread(options, unread, "loss_type is '" + name + "'", warnings);
    if (options.beta() != 0 && !options.use_ref_model()) {
      WarnUnread(options, {"beta", "use_bias_correction_kl"}, "use_ref_model is false", warnings);
    }
  }

  Grpo(const Options& options, Inputs& inputs) : options_(options) {
    inputs.ReadSequences(task_);
    task_.AddOutputs({"clip_ratio"});
    if (options.beta() != 0) task_.AddOutputs({"kl"});
    const Shape& shape = task_.shape;
    inputs.Get("attention_mask", {task_.shape});
    AddUnmaskedRows(task_, inputs, "attention_mask", "selected_token_ids");
    advantages_ = inputs.SpreadOverSequences("advantages", task_);
    if (inputs.Has("old_per_token_logps")) {
      old_ = inputs.Spread("old_per_token_logps", shape, {shape});
    }
    if (inputs.Has("vllm_is_ratio")) {
      sampler_ = inputs.SpreadOverSequences("vllm_is_ratio", task_);
      has_sampler_ = true;
    }
    ReadSupport(task_, inputs, "support_ids", "selected_token_ids");
    ReadItems(inputs);
    ReadReference(inputs);
    if (!reference_ && !task_.other) MoveIdleSequencesLast();

    for (int64_t row = 0; row < task_.rows(); ends_.push_back(row)) {
      const int64_t sequence = task_.SequenceOf(task_.positions[row]);
      const int64_t first = task_.sequence_offsets[sequence];
      const int64_t end = task_.sequence_offsets[sequence + 1];
      while (row < task_.rows() && task_.positions[row] >= first && task_.positions[row] < end)
        ++row;
    }
    if (by_sequence() || options.loss_type() == Options::VESPO) task_.group_ends = ends_;
  }

  TensorMap Outputs(const Scores& scores) const override {
    const Totals totals = Evaluate({0, task_.rows()}, scores, {});
    const double live = AtLeastOne(task_.rows());
    TensorMap outputs = {{"loss", Scalar(totals.loss)},
                         {"clip_ratio", Scalar((totals.clipped_low + totals.clipped_high) / live)}};
    if (options_.beta() != 0) outputs["kl"] = Scalar(totals.kl / live);
    return outputs;
  }

  void Differentiate(const std::string& /*output*/, RowRange rows, const Scores& scores,
                     std::span<RowGrad> grads) const override {
    Evaluate(rows, scores, grads);
  }

  v1::Training Observe(const Scores& scores) const override {
    if (task_.rows() == 0) return {};
    v1::Training::Ratios ratios;
    const Totals totals = Evaluate({0, task_.rows()}, scores, {}, &ratios);
    const double live = task_.rows();
    // Over num_items_in_batch, the loss is only this call's share of its batch's.
    const double whole = over_items() ? AtLeastOne(items_) / live : 1;
    v1::Training training = ObserveWith(totals.loss * whole, scores);
    if (!ratios.counts().empty()) {
      SetExtremes(scores, ratios);
      *training.mutable_ratios() = std::move(ratios);
    }
    v1::Means& means = *training.mutable_means();
    means.set_clip_ratio((totals.clipped_low + totals.clipped_high) / live);
    means.set_clip_ratio_low(totals.clipped_low / live);
    means.set_clip_ratio_high(totals.clipped_high / live);
    if (options_.beta() != 0) means.set_kl(totals.kl / live);
    if (const auto mismatch = SamplerMismatch()) means.set_sampler_mismatch(*mismatch);
    return training;
  }

  // A value that is not finite comes first, and then the ratio that is furthest from 1.
  std::optional<BadValue> FindBadValue(const Scores& scores) const override {
    if (const auto bad = Loss::FindBadValue(scores)) return bad;
    double furthest = std::log(kOutlierRatio);
    std::optional<BadValue> outlier;
    const bool by_token = reference_ || advantages_.per_position() || sampler_.per_position();
    int64_t begin = 0;
    for (const int64_t end : ends_) {
      for (int64_t row = begin; row < (by_token ? end : begin + 1); ++row) {
        if (const auto bad = BadInput(row)) return bad;
      }
      begin = end;
    }
    for (int64_t row = 0; row < task_.rows(); ++row) {
      const double log_ratio = LogRatio(scores, row);
      if (std::fabs(log_ratio) <= furthest) continue;
      if (std::isnan(log_ratio)) return BadValue{row, "old_per_token_logps", NAN};
      furthest = std::fabs(log_ratio);
      outlier = {row, "ratio", std::exp(log_ratio), true};
    }
    return outlier;
  }

 private:
  struct Totals {
    double loss = 0;
    double kl = 0;
    double clipped_low = 0;
    double clipped_high = 0;
    v1::Training::Ratios* ratios = nullptr;
  };

  bool by_sequence() const { return options_.importance_sampling_level() == Options::SEQUENCE; }

  bool over_items() const {
    const Options::LossType type = options_.loss_type();
    return type == Options::DAPO || type == Options::CISPO || type == Options::VESPO;
  }

  void ReadItems(Inputs& inputs) {
    const std::string name = "num_items_in_batch";
    items_ = task_.rows();
    if (!over_items()) {
      inputs.Skip({name},
                  "loss_type is '" + Spelling(Options::LossType_Name(options_.loss_type())) + "'");
    } else if (inputs.Has(name)) {
      items_ = inputs.Numbers(name, {{}, {1}})[0];
    }
  }

  void ReadReference(Inputs& inputs) {
    const std::string logps = "ref_per_token_logps";
    const ModelRoles model = Declare(options_).other;
    const std::vector<std::string> all = {logps, model.hidden, model.weight, model.bias,
                                          model.adapter()};
    if (!options_.use_ref_model()) {
      inputs.Skip(all, "use_ref_model is false");
    } else if (options_.beta() == 0) {
      // No warning: the term is there, with a weight of 0, and beta may be on a schedule.
      inputs.Skip(all, "");
    } else if (inputs.Has(logps)) {
      reference_ = inputs.Spread(logps, task_.shape, {task_.shape});
      inputs.SkipOther(logps + " is given");
    } else if (inputs.Has("ref_input") || inputs.Has("ref_weight")) {
      inputs.ReadOther(task_);
    } else {
      Refuse(
          "ref_per_token_logps: got nothing, want it or ref_input and ref_weight while beta is not "
          "0 and use_ref_model is true");
    }
  }

  // Without a KL term, a sequence with no advantage has no gradient. At the end, its rows leave no
  // gap for the engine to close.
  void MoveIdleSequencesLast() {
    if (advantages_.per_position()) return;
    std::vector<int32_t> positions;
    std::vector<int32_t> targets;
    int64_t moving = 0;
    for (int64_t row = 0; row < task_.rows(); ++row) {
      const int32_t at = task_.positions[row];
      if (advantages_[at] == 0) {
        positions.push_back(at);
        targets.push_back(task_.targets[row]);
      } else {
        task_.positions[moving] = at;
        task_.targets[moving++] = task_.targets[row];
      }
    }
    std::copy(positions.begin(), positions.end(), task_.positions.begin() + moving);
    std::copy(targets.begin(), targets.end(), task_.targets.begin() + moving);
  }

  // `live` is the number of the sequence's live tokens.
  double Divisor(double live) const {
    if (over_items()) return AtLeastOne(items_);
    const double sequences = task_.sequences();
    switch (options_.loss_type()) {
      case Options::GRPO:
      case Options::SAPO:
        return sequences * live;
      case Options::BNPO:
        return task_.rows();
      case Options::DR_GRPO:
        return sequences * options_.max_completion_length();
      default:  // LUSPO
        return sequences;
    }
  }

  double LogRatio(const Scores& scores, int64_t row) const {
    const double logp = scores.logp[row];
    return logp - (old_ ? (*old_)[task_.positions[row]] : logp);
  }

  std::optional<BadValue> BadInput(int64_t row) const {
    const int32_t at = task_.positions[row];
    const double reference = reference_ ? (*reference_)[at] : 0;
    if (!std::isfinite(reference)) return BadValue{row, "ref_per_token_logps", reference};
    if (!std::isfinite(advantages_[at])) return BadValue{row, "advantages", advantages_[at]};
    if (!std::isfinite(sampler_[at])) return BadValue{row, "vllm_is_ratio", sampler_[at]};
    return std::nullopt;
  }

  // Of single tokens, even where the loss takes their mean over a sequence, which hides an outlier.
  void SetExtremes(const Scores& scores, v1::Training::Ratios& ratios) const {
    double least = INFINITY;
    double most = -INFINITY;
    for (int64_t row = 0; row < task_.rows(); ++row) {
      least = std::fmin(least, LogRatio(scores, row));
      most = std::fmax(most, LogRatio(scores, row));
    }
    ratios.set_min(std::exp(least));
    ratios.set_max(std::exp(most));
  }

  // The mean of |ln vllm_is_ratio| a token. A sequence's ratio is the product of its tokens', so it
  // counts once. A ratio of 0 is the trainer's mask, and says nothing of the mismatch's size.
  std::optional<double> SamplerMismatch() const {
    if (!has_sampler_) return std::nullopt;
    double sum = 0;
    int64_t tokens = 0;
    int64_t begin = 0;
    for (const int64_t end : ends_) {
      for (int64_t row = begin; row < end; ++row) {
        const double ratio = sampler_[task_.positions[row]];
        if (ratio <= 0) continue;
        ++tokens;
        if (sampler_.per_position() || row == begin) sum += std::fabs(std::log(ratio));
      }
      begin = end;
    }
    return tokens > 0 ? std::optional(sum / tokens) : std::nullopt;
  }

  // What a whole sequence shares: GSPO's mean log ratio, or vespo's u.
  double SequenceLogWeight(RowRange rows, const Scores& scores) const {
    double sum = 0;
    if (by_sequence()) {
      for (int64_t row = rows.begin; row < rows.end; ++row) sum += LogRatio(scores, row);
      return sum / rows.size();
    }
    if (options_.loss_type() != Options::VESPO) return 0;
    const double floor = std::log(1e-8);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      sum += std::clamp(LogRatio(scores, row), -20.0, 20.0);
      if (sampler_.per_position() || row == rows.begin) {
        sum += std::clamp(std::log(sampler_[task_.positions[row]]), floor, 20.0);
      }
    }
    return std::clamp(sum, floor, 20.0);
  }

  PolicyTerm Policy(double ratio, double shared, double advantage, double logp) const {
    switch (options_.loss_type()) {
      case Options::CISPO:
        return Cispo(options_, ratio, advantage, logp);
      case Options::SAPO:
        return Sapo(options_, ratio, advantage);
      case Options::VESPO:
        return Vespo(options_, shared, advantage, logp);
      default:
        return Clipped(options_, ratio, advantage);
    }
  }

  // `rows` is all of one sequence, or part of it if its tokens do not depend on each other.
  void AddSequence(RowRange rows, double divisor, const Scores& scores, std::span<RowGrad> grads,
                   Totals& totals) const {
    const double shared = SequenceLogWeight(rows, scores);
    const double beta = options_.beta();
    const bool weighted = options_.loss_type() != Options::VESPO;
    double of_shared = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int32_t at = task_.positions[row];
      const double logp = scores.logp[row];
      const double ratio = std::exp(by_sequence() ? shared : LogRatio(scores, row));
      const double weight = weighted ? sampler_[at] : 1;
      const PolicyTerm term = Policy(ratio, shared, advantages_[at], logp);
      double of_log_ratio = weight * term.of_log_ratio;
      double of_logp = weight * term.of_logp;
      double kl = 0;
      if (reference_ || task_.other) {
        const double gap = (reference_ ? (*reference_)[at] : scores.reference_logp[row]) - logp;
        const double excess = std::exp(gap) - 1;
        const double correction = options_.use_bias_correction_kl() ? ratio : 1;
        kl = (excess - gap) * correction;
        of_logp -= beta * excess * correction;
        if (options_.use_bias_correction_kl()) of_log_ratio += beta * kl;
      }
      totals.loss += (weight * term.value + beta * kl) / divisor;
      totals.kl += kl;
      if (term.clipped) ++(advantages_[at] > 0 ? totals.clipped_high : totals.clipped_low);
      if (totals.ratios != nullptr) AddRatio(ratio, *totals.ratios);
      (by_sequence() ? of_shared : of_logp) += of_log_ratio;
      if (!grads.empty()) grads[row].logp = of_logp / divisor;
    }
    if (grads.empty() || !by_sequence()) return;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      grads[row].logp += of_shared / (divisor * rows.size());
    }
  }

  Totals Evaluate(RowRange rows, const Scores& scores, std::span<RowGrad> grads,
                  v1::Training::Ratios* ratios = nullptr) const {
    Totals totals{.ratios = ratios};
    int64_t begin = 0;
    for (const int64_t end : ends_) {
      const RowRange part{std::max(begin, rows.begin), std::min(end, rows.end)};
      if (part.size() > 0) AddSequence(part, Divisor(end - begin), scores, grads, totals);
      begin = end;
    }
    return totals;
  }

  Options options_;
  Broadcast advantages_;
  Broadcast sampler_{1};
  bool has_sampler_ = false;
  std::optional<Broadcast> old_;
  std::optional<Broadcast> reference_;
  double items_;
  std::vector<int64_t> ends_;  // of each sequence that has rows
};

}  // namespace

const LossKind kinds::kGrpo = KindOf<Grpo, &v1::Loss::grpo>();

}  // namespace lossd
