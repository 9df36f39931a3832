// Cross-entropy with class weights, label smoothing and z-loss, through a head or on given logits.

#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {
namespace {

using Options = v1::CrossEntropyOptions;

class CrossEntropy : public Loss {
 public:
  static Roles Declare(const Options& /*options*/, Task::Kind kind) {
    return kind == Task::Kind::kLogits ? Roles{{.hidden = "_input", .softcap_option = "softcap"}}
                                       : Roles{{.hidden = "_input",
                                                .weight = "lin_weight",
                                                .bias = "bias",
                                                .softcap_option = "softcap"}};
  }

  static void Check(const Options& options, Warnings& /*warnings*/, Task::Kind kind) {
    RequireFraction("label_smoothing", options.label_smoothing());
    if (kind == Task::Kind::kLogits && options.use_token_scaling()) {
      Refuse("use_token_scaling: got true, want false on given logits");
    }
  }

  CrossEntropy(const Options& options, Inputs& inputs, Task::Kind kind) : options_(options) {
    task_.kind = kind;
    if (kind == Task::Kind::kLogits) {
      inputs.ReadMatrices(task_);
    } else {
      inputs.ReadModel(task_, 2);
    }
    AddLabelledRows(task_, inputs, "target", options.ignore_index());
    const int64_t vocab = task_.model.vocab;
    const std::string name = kind == Task::Kind::kLogits ? "weight" : "ce_weight";
    if (inputs.Has(name)) weights_ = inputs.Numbers(name, {{vocab}});
    total_weight_ =
        weights_.empty() ? vocab : std::accumulate(weights_.begin(), weights_.end(), 0.0);

    task_.all_stats = true;
    task_.smooths = options.label_smoothing() != 0;
    task_.extras =
        task_.smooths || options.return_token_accuracy() || options.return_predicted_tokens();
    if (task_.smooths) task_.class_weights.assign(weights_.begin(), weights_.end());
    const Shape reduced = options.reduction() == Options::NONE ? task_.shape : Shape();
    task_.outputs["loss"].shape = reduced;
    if (options.return_z_loss()) task_.AddOutputs({"z_loss"}, reduced);
    if (options.return_token_accuracy()) task_.AddOutputs({"token_accuracy"}, reduced);
    if (options.return_predicted_tokens()) {
      task_.outputs["predicted_tokens"] = {task_.shape, DType::kI64};
    }
    if (options.reduction() == Options::MEAN) {
      const double live_weight = SumOverRows([this](int64_t row) { return WeightOf(row); });
      entropy_share_ = live_weight == 0 ? 0 : 1 / live_weight;
      z_share_ = 1 / AtLeastOne(task_.rows());
    }
  }

  TensorMap Outputs(const Scores& scores) const override {
    const auto reduce = [this](auto value) {
      return task_.reduced() ? Scalar(SumOverRows(value)) : PerPosition(value);
    };
    const auto z_loss = [&](int64_t row) {
      const double lse = scores.stats[row].lse();
      return TermsOf(row, scores).lse_square * lse * lse;
    };
    // The loss is linear in these statistics, so the row gradients are its coefficients.
    TensorMap outputs = {{"loss", reduce([&](int64_t row) {
                            const RowStats& stats = scores.stats[row];
                            const Terms k = TermsOf(row, scores);
                            const double smooth =
                                k.lse * stats.lse() + k.logit_sum * stats.logit_sum;
                            return k.logp * stats.logp + (task_.smooths ? smooth : 0) +
                                   (options_.lse_square_scale() != 0 ? z_loss(row) : 0);
                          })}};
    if (options_.return_z_loss()) outputs["z_loss"] = reduce(z_loss);
    if (options_.return_token_accuracy()) {
      const double hit = task_.reduced() ? 1 / AtLeastOne(task_.rows()) : 1;
      outputs["token_accuracy"] = reduce([&](int64_t row) {
        return scores.stats[row].argmax(task_.targets[row]) == task_.targets[row] ? hit : 0;
      });
    }
    if (options_.return_predicted_tokens()) {
      outputs["predicted_tokens"] = PerPosition<int64_t>(
          [&](int64_t row) { return scores.stats[row].argmax(task_.targets[row]); }, DType::kI64,
          -1);
    }
    return outputs;
  }

  void Differentiate(const std::string& /*output*/, RowRange rows, const Scores& scores,
                     std::span<RowGrad> grads) const override {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Terms k = TermsOf(row, scores);
      grads[row].logp = k.logp;
      grads[row].lse = k.lse;
      grads[row].lse_square = k.lse_square;
      grads[row].logit_sum = k.logit_sum;
    }
  }

  v1::Training Observe(const Scores& scores) const override {
    const TensorMap outputs = Outputs(scores);
    const auto mean = [&](const char* name, bool is_mean) {
      const std::vector<double> values = Convert<double>(outputs.at(name));
      const double sum = std::accumulate(values.begin(), values.end(), 0.0);
      return is_mean ? sum : sum / AtLeastOne(task_.rows());
    };
    v1::Training training =
        ObserveWith(mean("loss", options_.reduction() == Options::MEAN), scores);
    if (training.tokens() > 0 && options_.return_token_accuracy()) {
      training.mutable_means()->set_accuracy(mean("token_accuracy", task_.reduced()));
    }
    return training;
  }

 private:
  struct Terms {
    double logp;
    double lse;
    double lse_square;
    double logit_sum;
  };

  double WeightOf(int64_t row) const { return weights_.empty() ? 1 : weights_[task_.targets[row]]; }

  // Smoothing adds -eps / V * sum w[j] * (z[j] - lse).
  Terms TermsOf(int64_t row, const Scores& scores) const {
    const double scaling = options_.use_token_scaling() ? std::exp(scores.stats[row].logp) : 1;
    const double eps = options_.label_smoothing();
    const double share = scaling * entropy_share_;
    const double each = share * eps / task_.model.vocab;
    return {-share * (1 - eps) * WeightOf(row), each * total_weight_,
            scaling * z_share_ * options_.lse_square_scale(), -each};
  }

  Options options_;
  std::vector<double> weights_;
  double total_weight_;
  double entropy_share_ = 1;
  double z_share_ = 1;
};

}  // namespace

const LossKind kinds::kLinearCrossEntropy =
    KindOf<CrossEntropy, &v1::Loss::linear_cross_entropy, Task::Kind::kSoftmax>();
const LossKind kinds::kCrossEntropy =
    KindOf<CrossEntropy, &v1::Loss::cross_entropy, Task::Kind::kLogits>();

}  // namespace lossd
