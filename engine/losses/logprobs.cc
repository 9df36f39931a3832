// Per-token statistics, with the formula left to the trainer.

#include <algorithm>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "engine/losses/sets.h"
#include "kernels/sets/top.h"

namespace lossd {
namespace {

using Options = v1::LogprobsOptions;

class Logprobs : public Loss {
 public:
  static Roles Declare(const Options& /*options*/) {
    return {.model = {"hidden", "weight", "bias", "logit_scale", "softcap"},
            .temperature_option = "temperature"};
  }

  static void Check(const Options& options, Warnings& /*warnings*/) {
    if (options.has_top_k() && (options.top_k() < 1 || options.top_k() > kMostTops)) {
      Refuse("top_k: got {}, want a number from 1 to {}", options.top_k(), kMostTops);
    }
  }

  Logprobs(const Options& options, Inputs& inputs)
      : wanted_(options.outputs().begin(), options.outputs().end()) {
    if (wanted_.empty()) wanted_ = {Options::LOGP};
    inputs.ReadModel(task_, 0);
    AddUnmaskedRows(task_, inputs, "mask", "ids");
    task_.all_stats = std::ranges::any_of(wanted_, [](int output) {
      return output != Options::LOGP && output != Options::REST_LOGP;
    });
    if (wanted_ == std::set<int>{Options::LOGP}) task_.logp_output = NameOf(Options::LOGP);
    task_.extras = wanted_.contains(Options::IS_TOP1) || wanted_.contains(Options::MEAN_LOGITS);
    task_.outputs.clear();
    for (const int output : wanted_) {
      task_.outputs[NameOf(output)] = {task_.shape,
                                       output == Options::IS_TOP1 ? DType::kBool : DType::kF32,
                                       UnitGrad(NameOf(output)).has_value()};
    }
    ReadTemperatures(task_, inputs, "temperatures");
    ReadSets(options, inputs);
  }

  TensorMap Outputs(const Scores& scores) const override {
    TensorMap outputs;
    for (const int output : wanted_) {
      const auto value = [&](int64_t row) {
        if (output == Options::REST_LOGP) return static_cast<double>(scores.rest_logp[row]);
        return output == Options::LOGP ? scores.logp[row] : Value(output, scores.stats[row], row);
      };
      outputs[NameOf(output)] = output == Options::IS_TOP1
                                    ? PerPosition<uint8_t>(value, DType::kBool)
                                    : PerPosition(value);
    }
    return outputs;
  }

  void Differentiate(const std::string& output, RowRange rows, const Scores& /*scores*/,
                     std::span<RowGrad> grads) const override {
    const RowGrad unit = *UnitGrad(output);
    std::fill(grads.begin() + rows.begin, grads.begin() + rows.end, unit);
  }

 private:
  static std::string NameOf(int output) { return Spelling(Options::Output_Name(output)); }

  void ReadSets(const Options& options, Inputs& inputs) {
    TokenSets& sets = task_.sets;
    // Declares an output with `size` values at each position.
    const auto declare = [&](const char* name, int64_t size, DType dtype) {
      Shape shape = task_.shape;
      shape.push_back(size);
      task_.outputs[name] = {shape, dtype, IsFloat(dtype), true};
      return name;
    };
    ReadSupport(task_, inputs, "support_ids", "ids");
    if (inputs.Has("score_ids")) {
      ReadScoreIds(task_, inputs, "score_ids");
      sets.score_output = declare("score_logp", sets.scores, DType::kF32);
    } else if (wanted_.contains(Options::REST_LOGP)) {
      Refuse("score_ids: got nothing, want the ids that the output rest_logp leaves out");
    }
    if (!options.has_top_k()) return;
    sets.tops = options.top_k();
    if (sets.tops > task_.model.vocab) {
      Refuse("top_k: got {}, want at most the vocabulary's size, {}", sets.tops, task_.model.vocab);
    }
    sets.top_ids_output = declare("top_ids", sets.tops, DType::kI64);
    sets.top_logp_output = declare("top_logp", sets.tops, DType::kF32);
  }

  // Nothing for an output that has no gradient.
  static std::optional<RowGrad> UnitGrad(const std::string& output) {
    if (output == "logp") return RowGrad{.logp = 1};
    if (output == "entropy") return RowGrad{.entropy = 1};
    if (output == "lse") return RowGrad{.lse = 1};
    if (output == "rest_logp") return RowGrad{.rest_logp = 1};
    return std::nullopt;
  }

  double Value(int output, const RowStats& stats, int64_t row) const {
    switch (output) {
      case Options::ENTROPY:
        return stats.entropy;
      case Options::LSE:
        return stats.lse();
      case Options::IS_TOP1:
        return stats.argmax(task_.targets[row]) == task_.targets[row] ? 1 : 0;
      case Options::MEAN_LOGITS:
        return static_cast<double>(stats.logit_sum) / task_.model.vocab;
      default:
        return stats.log_sum_sq;
    }
  }

  std::set<int> wanted_;
};

}  // namespace

const LossKind kinds::kLogprobs = KindOf<Logprobs, &v1::Loss::logprobs>();

}  // namespace lossd
