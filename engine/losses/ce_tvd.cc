// Each token's cross-entropy and total variation distance from a teacher, on given logits.
// kernels/rows/variation.h has the sums.

#include <cmath>

#include "engine/losses/registry.h"

namespace lossd {
namespace {

class CeTvd : public Loss {
 public:
  static Roles Declare(const v1::CeTvdOptions& /*options*/) {
    return {{"student_logits"}, {"teacher_logits"}};
  }

  static void Check(const v1::CeTvdOptions& /*options*/, Warnings& /*warnings*/) {}

  CeTvd(const v1::CeTvdOptions& options, Inputs& inputs) {
    task_.kind = Task::Kind::kLogits;
    inputs.ReadMatrices(task_);
    AddLabelledRows(task_, inputs, "target", options.ignore_index());
    const Output per_token{.shape = task_.shape, .differentiable = true};
    task_.outputs = {{"ce", per_token}, {"tvd", per_token}};
  }

  TensorMap Outputs(const Scores& scores) const override {
    return {{"ce", PerPosition([&](int64_t row) { return -scores.stats[row].logp; })},
            {"tvd", PerPosition([&](int64_t row) { return scores.sums[row]; })}};
  }

  void Differentiate(const std::string& output, RowRange rows, const Scores& /*scores*/,
                     std::span<RowGrad> grads) const override {
    const RowGrad grad = output == "ce" ? RowGrad{.logp = -1} : RowGrad{.value = 1};
    std::ranges::fill(grads.subspan(rows.begin, rows.size()), grad);
  }

  std::optional<BadValue> FindBadValue(const Scores& scores) const override {
    if (const auto bad = Loss::FindBadValue(scores)) return bad;
    for (int64_t row = 0; row < task_.rows(); ++row) {
      if (!std::isfinite(scores.sums[row])) return BadValue{row, "tvd", scores.sums[row]};
    }
    return std::nullopt;
  }
};

}  // namespace

const LossKind kinds::kCeTvd = KindOf<CeTvd, &v1::Loss::ce_tvd>();

}  // namespace lossd
