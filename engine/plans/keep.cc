// The plan that keeps the whole [rows, V] matrix, so that Backward is just two GEMMs.

#include <algorithm>

#include "engine/planner/choose.h"
#include "engine/plans/kept_gemms.h"

namespace lossd {
namespace {

class KeepPlan : public Plan {
 public:
  explicit KeepPlan(const Tiling& tiling) : tiling_(tiling) {}

  Work Forward(ForwardPass& pass) override {
    const int64_t rows = pass.rows();
    const CastMatrix& weight = pass.model().weight;
    kept_ = Scratch(pass.backend, weight.dtype, rows, weight.rows);
    Pending scores = pass.scorer.Score({0, rows}, kept_, tiling_.score_rows);
    if (tiling_.early_rows > 0) {
      early_ = Scratch(pass.backend, DType::kF32, tiling_.early_rows, pass.model().width());
    }
    pass.EnqueueOutputs(std::move(scores), EarlyGemm(pass, {0, tiling_.early_split}));
    return {.plan = v1::Execution::KEEP,
            .rows = rows,
            .chunks = CeilDiv(rows, tiling_.score_rows),
            .workspace_bytes = tiling_.working_bytes,
            .flops = pass.ScoringFlops(),
            .held_bytes = tiling_.held_bytes,
            .borrowed_bytes = std::max<int64_t>(tiling_.held_bytes - tiling_.working_bytes, 0)};
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    pass.MakeRoom(tiling_.working_bytes);
    Sinks sinks = pass.gradients.Hidden();
    sinks.small = pass.gradients.Small();
    const Selection& selection =
        pass.Selected(EarlyGemm(pass, {tiling_.early_split, tiling_.early_rows}));
    const int64_t rows = selection.size();
    if (rows == 0) {
      early_ = {};
      Clear(pass.backend, pass.gradients.Open());
      return Work{v1::Execution::KEEP};
    }
    const bool streamed = pass.context.streamed && sinks.on_final;
    const int64_t block = std::min(rows, streamed ? tiling_.streamed_rows : tiling_.gemm_rows);
    const int64_t redone =
        MultiplyKept(pass.scorer, selection, {0, pass.rows()}, kept_, block, tiling_.redo_rows,
                     sinks, std::move(early_), [&] { return pass.gradients.Weight(); });
    return Work{.plan = v1::Execution::KEEP,
                .rows = rows,
                .chunks = CeilDiv(rows, block),
                .workspace_bytes = tiling_.working_bytes,
                .flops = pass.GradientFlops(rows) + pass.GemmFlops(redone)};
  }

 private:
  // See Tiling::early_rows.
  Overlap EarlyGemm(const Pass& pass, RowRange rows) const {
    if (rows.size() == 0) return nullptr;
    return [this, &pass, rows] {
      MultiplyByWeight(pass.model(), kept_.Rows(rows.begin, rows.size()),
                       early_.Rows(rows.begin, rows.size()));
    };
  }

  const Tiling tiling_;
  Scratch kept_;   // [rows, V]
  Scratch early_;  // [early_rows, H] fp32: the first rows of `kept_` times the weight
};

}  // namespace

std::unique_ptr<Plan> MakeKeepPlan(const Tiling& tiling) {
  return std::make_unique<KeepPlan>(tiling);
}

}  // namespace lossd
