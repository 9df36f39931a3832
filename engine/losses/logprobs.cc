// Per-token statistics, with the formula left to the trainer.

#include "engine/losses/options.h"
#include "engine/losses/registry.h"

namespace lossd {
namespace {

using Options = v1::LogprobsOptions;

class Logprobs : public Loss {
 public:
  static Roles Declare(const Options& /*options*/) {
    return {.model = {"hidden", "weight", "bias", "logit_scale", "softcap"},
            .temperature_option = "temperature"};
  }

  static void Check(const Options& /*options*/, Warnings& /*warnings*/) {}

  Logprobs(const Options& options, Inputs& inputs)
      : wanted_(options.outputs().begin(), options.outputs().end()) {
    if (wanted_.empty()) wanted_ = {Options::LOGP};
    inputs.ReadModel(task_, 0);
    AddUnmaskedRows(task_, inputs, "mask", "ids");
    task_.all_stats = wanted_ != std::set<int>{Options::LOGP};
    if (!task_.all_stats) task_.logp_output = NameOf(Options::LOGP);
    task_.extras = wanted_.contains(Options::IS_TOP1) || wanted_.contains(Options::MEAN_LOGITS);
    task_.outputs.clear();
    for (const int output : wanted_) {
      task_.outputs[NameOf(output)] = {task_.shape,
                                       output == Options::IS_TOP1 ? DType::kBool : DType::kF32,
                                       UnitGrad(NameOf(output)).has_value()};
    }
  }

  TensorMap Outputs(const Scores& scores) const override {
    TensorMap outputs;
    for (const int output : wanted_) {
      const auto value = [&](int64_t row) {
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

  // Nothing for an output that has no gradient.
  static std::optional<RowGrad> UnitGrad(const std::string& output) {
    if (output == "logp") return RowGrad{.logp = 1};
    if (output == "entropy") return RowGrad{.entropy = 1};
    if (output == "lse") return RowGrad{.lse = 1};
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
