// The plan that keeps nothing. Backward forms the logits again, a tile at a time.

#include "engine/planner/choose.h"
#include "engine/plans/sweep.h"

namespace lossd {
namespace {

class RecomputePlan : public Plan {
 public:
  explicit RecomputePlan(const Tiling& tiling) : tiling_(tiling) {}

  Work Forward(ForwardPass& pass) override {
    const int64_t rows = pass.rows();
    pass.EnqueueOutputs(rows > 0 ? pass.scorer.Score({0, rows}, {}, tiling_.score_rows)
                                 : Pending());
    return {.plan = tiling_.plan,
            .rows = rows,
            .chunks = rows > 0 ? CeilDiv(rows, tiling_.score_rows) : 0,
            .workspace_bytes = tiling_.working_bytes,
            .flops = pass.ScoringFlops()};
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    const Selection& selection = pass.Selected();
    if (selection.size() > 0) return SweepLogits(pass, selection);
    Clear(pass.backend, pass.gradients.Open());
    return Work{tiling_.plan};
  }

 private:
  const Tiling tiling_;
};

}  // namespace

std::unique_ptr<Plan> MakeRecomputePlan(const Tiling& tiling) {
  return std::make_unique<RecomputePlan>(tiling);
}

}  // namespace lossd
