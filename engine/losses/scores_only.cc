#include "engine/losses/scores_only.h"

#include "base/fail.h"

namespace lossd {
namespace {

using namespace score_names;  // NOLINT(google-build-using-namespace)

class ScoresOnlyLoss : public Loss {
 public:
  explicit ScoresOnlyLoss(const Task& of) {
    task_ = of;
    task_.group_ends.clear();  // Each row's gradient now comes from upstream.
    task_.all_stats = true;
    const Output logp{task_.shape, DType::kF32, true};
    task_.outputs = {{kLogp, logp}, {kEntropy, {task_.shape}}, {kVocabSize, {{}, DType::kI64}}};
    if (std::ssize(task_.LivePositions()) < task_.rows()) task_.outputs[kSecondLogp] = logp;
    if (task_.other) task_.AddOutputs({kReferenceLogp}, task_.shape);
    if (task_.logit_sums) task_.AddOutputs({kLogitSums}, {task_.sequences()});
  }

  TensorMap Outputs(const Scores& scores) const override {
    TensorMap outputs;
    for (const auto& [name, output] : task_.outputs) {
      outputs[name] = HostTensor(output.dtype, output.shape);
    }
    const auto floats = [&](const char* name) {
      return outputs.contains(name) ? outputs.at(name).values<float>() : std::span<float>();
    };
    const std::span<float> first = floats(kLogp);
    const std::span<float> second = floats(kSecondLogp);
    const std::span<float> entropy = floats(kEntropy);
    const std::span<float> reference = floats(kReferenceLogp);
    for (int64_t row = 0; row < task_.rows(); ++row) {
      const int32_t at = task_.positions[row];
      (task_.RepeatsPosition(row) ? second : first)[at] = scores.logp[row];
      entropy[at] = scores.stats[row].entropy;
      if (task_.other) reference[at] = scores.reference_logp[row];
    }
    const std::span<float> sums = floats(kLogitSums);
    for (int64_t sequence = 0; sequence < std::ssize(sums); ++sequence) {
      sums[sequence] = static_cast<float>(LogitSum(scores, sequence));
    }
    outputs.at(kVocabSize).values<int64_t>()[0] = task_.model.vocab;
    return outputs;
  }

  void Differentiate(const std::string& output, RowRange rows, const Scores& /*scores*/,
                     std::span<RowGrad> grads) const override {
    const bool of_second = output == kSecondLogp;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (task_.RepeatsPosition(row) == of_second) grads[row].logp = 1;
    }
  }

  // The whole loss looks for it, and the step must count once.
  std::optional<BadValue> FindBadValue(const Scores& /*scores*/) const override {
    return std::nullopt;
  }
};

}  // namespace

std::unique_ptr<Loss> ScoresOnly(const Loss& loss) {
  if (loss.task().sequence_offsets.empty()) {
    Refuse("loss: got one without sequences, want grpo or a preference loss for a shard");
  }
  return std::make_unique<ScoresOnlyLoss>(loss.task());
}

}  // namespace lossd
