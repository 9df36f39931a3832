// KL, Jensen-Shannon and total variation of two given matrices. kernels/rows/pairwise.h has the
// terms.

#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {
namespace {

class MatrixDivergence : public Loss {
 public:
  static Roles Declare(const v1::KlDivOptions& /*options*/) { return {{"y_pred"}, {"y_true"}}; }
  static Roles Declare(const v1::JsdOptions& /*options*/) { return {{"log_q"}, {"log_p"}}; }
  static Roles Declare(const v1::TvdOptions& /*options*/) { return {{"p"}, {"q"}}; }

  static void Check(const v1::KlDivOptions& options, Warnings& warnings) {
    if (options.log_target()) WarnUnread(options, {"eps"}, "log_target is true", warnings);
  }
  static void Check(const v1::JsdOptions& options, Warnings& /*warnings*/) {
    RequireFraction("beta", options.beta());
  }
  static void Check(const v1::TvdOptions& /*options*/, Warnings& /*warnings*/) {}

  MatrixDivergence(const v1::KlDivOptions& options, Inputs& inputs) {
    inputs.ReadMatrices(task_);
    AddRowsMaskedByLabels(task_, inputs, "", 0);
    Set({options.log_target() ? Kind::kLogKl : Kind::kKl, static_cast<float>(options.eps())},
        options.reduction());
  }

  MatrixDivergence(const v1::JsdOptions& options, Inputs& inputs) {
    inputs.ReadMatrices(task_);
    AddRowsMaskedByLabels(task_, inputs, "shift_labels", options.ignore_index());
    const double beta = options.beta();
    const Kind ends = beta == 0 ? Kind::kLogKl : Kind::kReverseKl;
    Set({beta == 0 || beta == 1 ? ends : Kind::kJensenShannon, 0, Mixture::Of(beta)},
        v1::Terms::BATCHMEAN);
  }

  MatrixDivergence(const v1::TvdOptions& options, Inputs& inputs) {
    inputs.ReadMatrices(task_);
    AddRowsMaskedByLabels(task_, inputs, "shift_labels", options.ignore_index());
    Set({Kind::kTotalVariation}, options.reduction());
  }

  // Unreduced terms stay on the device, and the engine adds them as `loss`.
  TensorMap Outputs(const Scores& scores) const override {
    if (!task_.reduced()) return {};
    return {{"loss", Scalar(share_ * SumOverRows([&](int64_t row) { return scores.sums[row]; }))}};
  }

  void Differentiate(const std::string& /*output*/, RowRange rows, const Scores& /*scores*/,
                     std::span<RowGrad> grads) const override {
    for (int64_t row = rows.begin; row < rows.end; ++row) grads[row].value = share_;
  }

  v1::Training Observe(const Scores& scores) const override {
    const double sum = SumOverRows([&](int64_t row) { return scores.sums[row]; });
    return ObserveWith(sum * (share_ == 1 ? 1 / AtLeastOne(task_.rows()) : share_), scores);
  }

 private:
  using Kind = Pairwise::Kind;

  void Set(const Pairwise& terms, v1::Terms::Reduction reduction) {
    task_.kind = Task::Kind::kPairwise;
    task_.pairwise = terms;
    const int64_t vocab = task_.model.vocab;
    if (reduction == v1::Terms::NONE) task_.outputs["loss"].shape = {task_.shape[0], vocab};
    if (reduction == v1::Terms::BATCHMEAN) share_ = 1 / AtLeastOne(task_.rows());
    if (reduction == v1::Terms::MEAN) share_ = 1 / (AtLeastOne(task_.rows()) * vocab);
  }

  double share_ = 1;
};

}  // namespace

const LossKind kinds::kKlDiv = KindOf<MatrixDivergence, &v1::Loss::kl_div>();
const LossKind kinds::kJsd = KindOf<MatrixDivergence, &v1::Loss::jsd>();
const LossKind kinds::kTvd = KindOf<MatrixDivergence, &v1::Loss::tvd>();

}  // namespace lossd
