// Losses that compare a student's whole rows with a teacher's. kernels/rows/distil.h has the sums.

#include <fmt/core.h>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {
namespace {

// A loss that is a fixed multiple of each row's value.
class RowValueLoss : public Loss {
 public:
  void Differentiate(const std::string& /*output*/, RowRange rows, const Scores& /*scores*/,
                     std::span<RowGrad> grads) const override {
    const float share = Share();
    for (int64_t row = rows.begin; row < rows.end; ++row) grads[row].value = share;
  }

 protected:
  explicit RowValueLoss(double beta) {
    task_.kind = Task::Kind::kDistil;
    task_.distillation.mixture = Mixture::Of(beta);
  }

  // That multiple.
  virtual double Share() const { return task_.reduced() ? 1 / AtLeastOne(task_.rows()) : 1; }

  // Reads a teacher whose vocabulary may be padded wider than the student's.
  void ReadWiderTeacher(Inputs& inputs) {
    inputs.ReadOther(task_, true);
    if (task_.other->vocab == task_.model.vocab) return;
    inputs.Warn(fmt::format(
        "teacher_weight: has {} rows to the student's {}, whose logits are padded with zeros",
        task_.other->vocab, task_.model.vocab));
  }

  double Mean(const Scores& scores, float DistilStats::*field) const {
    return SumOverRows([&](int64_t row) { return scores.distil[row].*field; }) /
           AtLeastOne(task_.rows());
  }
};

// A soft loss against the teacher plus a hard one against the labels.
class Distil : public RowValueLoss {
 public:
  static Roles Declare(const v1::DistillationOptions& /*options*/, bool /*cosine*/) {
    return {{"student_input", "student_weight", "student_bias"},
            {"teacher_input", "teacher_weight", "teacher_bias"},
            "temperature"};
  }

  static void Check(const v1::DistillationOptions& options, Warnings& /*warnings*/, bool cosine) {
    if (!cosine) RequireFraction("beta", options.beta());
  }

  Distil(const v1::DistillationOptions& options, Inputs& inputs, bool cosine)
      : RowValueLoss(options.beta()) {
    inputs.ReadModel(task_, 2);
    ReadWiderTeacher(inputs);
    // The hard loss is taken before any transform.
    inputs.RequirePlainHead("`divergence` takes any");
    task_.AddOutputs({"soft_loss", "hard_loss"});
    AddLabelledRows(task_, inputs, "true_labels", options.ignore_index());
    task_.distillation.cosine = cosine;
    task_.distillation.soft_weight = options.weight_soft_loss();
    task_.distillation.hard_weight = options.weight_hard_loss();
    task_.distillation.hard = true;
  }

  TensorMap Outputs(const Scores& scores) const override {
    const double soft = Mean(scores, &DistilStats::soft);
    const double hard = Mean(scores, &DistilStats::hard);
    const Distillation& weights = task_.distillation;
    // With no weight, labels that the bias bans must not turn the loss into NaN.
    const double weighted_hard = weights.hard_weight == 0 ? 0 : weights.hard_weight * hard;
    return {{"loss", Scalar(weights.soft_weight * soft + weighted_hard)},
            {"soft_loss", Scalar(soft)},
            {"hard_loss", Scalar(hard)}};
  }
};

// The soft loss alone.
class LinearJsd : public RowValueLoss {
 public:
  static Roles Declare(const v1::LinearJsdOptions& /*options*/) {
    return {
        {"student_input", "student_weight"}, {"teacher_input", "teacher_weight"}, "temperature"};
  }

  static void Check(const v1::LinearJsdOptions& options, Warnings& /*warnings*/) {
    RequireFraction("jsd_beta", options.jsd_beta());
  }

  LinearJsd(const v1::LinearJsdOptions& options, Inputs& inputs)
      : RowValueLoss(options.jsd_beta()) {
    inputs.ReadModel(task_, 2);
    inputs.ReadOther(task_);
    AddRowsMaskedByLabels(task_, inputs, "shift_labels", options.ignore_index());
  }

  TensorMap Outputs(const Scores& scores) const override {
    return {{"loss", Scalar(Mean(scores, &DistilStats::soft))}};
  }
};

// KL divergence from given probabilities. kernels/rows/soft_labels.h has its sums.
class LinearKlDiv : public RowValueLoss {
 public:
  static Roles Declare(const v1::LinearKlDivOptions& /*options*/) {
    return {{"student_input", "student_weight"}, {"target"}, "temperature"};
  }

  static void Check(const v1::LinearKlDivOptions& options, Warnings& /*warnings*/) {
    if (options.reduction() == v1::Terms::NONE) {
      Refuse("reduction: got 'none', want 'batchmean', 'mean' or 'sum' through a head");
    }
  }

  LinearKlDiv(const v1::LinearKlDivOptions& options, Inputs& inputs)
      : RowValueLoss(0), reduction_(options.reduction()) {
    inputs.ReadModel(task_, 2);
    inputs.ReadOther(task_);
    AddRowsMaskedByLabels(task_, inputs, "shift_labels", options.ignore_index());
    task_.distillation.floor = options.eps();
  }

  TensorMap Outputs(const Scores& scores) const override {
    const double sum = SumOverRows([&](int64_t row) { return scores.distil[row].soft; });
    return {{"loss", Scalar(Share() * sum)}};
  }

  v1::Training Observe(const Scores& scores) const override {
    if (reduction_ != v1::Terms::SUM) return Loss::Observe(scores);
    return ObserveWith(Mean(scores, &DistilStats::soft), scores);
  }

 private:
  double Share() const override {
    if (reduction_ == v1::Terms::SUM) return 1;
    return RowValueLoss::Share() / (reduction_ == v1::Terms::MEAN ? task_.model.vocab : 1);
  }

  v1::Terms::Reduction reduction_;
};

// The soft loss per token, with the reduction left to the trainer.
class Divergence : public RowValueLoss {
 public:
  static Roles Declare(const v1::DivergenceOptions& /*options*/) {
    return {{"student_hidden", "student_weight", "student_bias", "student_logit_scale",
             "student_softcap"},
            {"teacher_hidden", "teacher_weight", "teacher_bias", "teacher_logit_scale",
             "teacher_softcap"},
            "temperature"};
  }

  static void Check(const v1::DivergenceOptions& options, Warnings& /*warnings*/) {
    RequireFraction("beta", options.beta());
  }

  Divergence(const v1::DivergenceOptions& options, Inputs& inputs) : RowValueLoss(options.beta()) {
    inputs.ReadModel(task_, 0);
    ReadWiderTeacher(inputs);
    AddUnmaskedRows(task_, inputs, "mask", "");
    task_.outputs = {{"divergence", {.shape = task_.shape, .differentiable = true}},
                     {"entropy", {task_.shape}}};
    task_.averaged_output = "divergence";
  }

  TensorMap Outputs(const Scores& scores) const override {
    return {{"divergence", PerPosition([&](int64_t row) { return scores.distil[row].soft; })},
            {"entropy", PerPosition([&](int64_t row) { return scores.distil[row].entropy; })}};
  }
};

}  // namespace

const LossKind kinds::kDistilJsd = KindOf<Distil, &v1::Loss::distil_jsd, false>();
const LossKind kinds::kDistilCosine = KindOf<Distil, &v1::Loss::distil_cosine, true>();
const LossKind kinds::kLinearJsd = KindOf<LinearJsd, &v1::Loss::linear_jsd>();
const LossKind kinds::kLinearKlDiv = KindOf<LinearKlDiv, &v1::Loss::linear_kl_div>();
const LossKind kinds::kDivergence = KindOf<Divergence, &v1::Loss::divergence>();

}  // namespace lossd
