// The plan for rows with narrow supports. Their gradient is zero outside them, so Backward runs no
// GEMM: it gathers rows of the weight for the hidden gradient, and hidden states for the weight's.

#include "engine/entries.h"
#include "engine/planner/choose.h"

namespace lossd {
namespace {

class SparsePlan : public Plan {
 public:
  explicit SparsePlan(const Tiling& tiling) : scoring_(MakeRecomputePlan(tiling)) {}

  Work Forward(ForwardPass& pass) override { return scoring_->Forward(pass); }

  std::optional<Work> Backward(BackwardPass& pass) override {
    const Selection& selection = pass.Selected();
    if (selection.size() == 0) return std::nullopt;
    const std::optional<GradientEntries> gradient = pass.scorer.AsEntries(selection);
    if (!gradient) return std::nullopt;

    const ProfilerRange range(pass.backend, "lossd sparse products");
    Backend& backend = pass.backend;
    const BoundModel& model = pass.model();
    const int64_t count = gradient->starts.back();
    const Sinks sinks = pass.gradients.Open();
    if (sinks.hidden) {
      if (selection.size() < sinks.hidden.rows) Clear(backend, sinks.hidden);
      const DeviceArray rows(backend, sinks.HiddenRowsOf(selection));
      const Lines lines{selection.size(), count, gradient->device_starts.data(),
                        gradient->columns.data(), gradient->values.data()};
      backend.Run(SparseProduct{.lines = lines,
                                .source = model.weight.stored,
                                .out = model.ForWeight(sinks.hidden),
                                .out_rows = rows.data(),
                                .rounding = model.weight.rounding()});
      if (const Matrix& adapter = model.options.adapter) {
        backend.Run(SparseProduct{lines, adapter, model.ForAdapter(sinks.hidden), rows.data()});
      }
      if (sinks.on_final) sinks.on_final(sinks.hidden.rows);
    }
    if (sinks.weight || sinks.small) {
      const Columns columns(
          backend,
          {count, gradient->rows.data(), gradient->columns.data(), gradient->values.data()},
          model.weight.rows);
      const Matrix& x = model.AllRows();
      const auto& [bias, adapter] = sinks.small;
      if (sinks.weight) backend.Run(SparseProduct{columns, model.ForWeight(x), sinks.weight});
      if (adapter) backend.Run(SparseProduct{columns, model.ForAdapter(x), adapter});
      if (bias) SumLines(backend, columns, bias);
    }
    const double share = 1.0 * count / (selection.size() * model.weight.rows);
    return Work{.plan = v1::Execution::SPARSE,
                .rows = selection.size(),
                .chunks = 1,
                .flops = share * pass.GradientFlops(selection.size())};
  }

 private:
  std::unique_ptr<Plan> scoring_;  // whose Forward keeps nothing either
};

}  // namespace

std::unique_ptr<Plan> MakeSparsePlan(const Tiling& tiling) {
  return std::make_unique<SparsePlan>(tiling);
}

}  // namespace lossd
