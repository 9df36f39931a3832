// The plan that keeps a sample of each row's probabilities, so that Backward needs no dense GEMM.

#include "engine/planner/choose.h"
#include "engine/plans/sparse_gemms.h"

namespace lossd {
namespace {

using v1::Execution;
using v1::SamplingReport;

class SampledPlan : public Plan {
 public:
  // Scores the first chunk. False, with an obstacle, if the step is better run exact.
  bool Probe(const Pass& pass, bool may_defer) {
    const v1::Sampling& options = *pass.sampling.options;
    std::optional<SampleTiling> tiling =
        Agreed(pass.context.votes, PlanSample(pass.ProblemOf(pass.rows()), options.threshold(),
                                              pass.workspace_bytes, pass.execution));
    if (!tiling) {
      pass.sampling.obstacle = SamplingReport::WORKSPACE;
      return false;
    }
    working_bytes_ = tiling->working_bytes;
    pass.MakeRoom(working_bytes_);
    sampler_.emplace(pass.scorer, pass.context.votes, pass.rows(), options, *tiling, may_defer,
                     pass.workspace.OpenSide(pass.backend.device()));
    if (sampler_->Probe()) return true;
    pass.sampling.obstacle = sampler_->obstacle();
    return false;
  }

  // If later rows are too flat, the scores are still whole, and Backward recomputes.
  Work Forward(ForwardPass& pass) override {
    pass.EnqueueOutputs(
        sampler_->ScoreTheRest(), [this] { sampler_->DrawTheLast(); }, false);
    const int64_t chunks = sampler_->chunks();
    const bool sampled = Finish(pass);
    return {.plan = sampled ? Execution::SAMPLED : Execution::RECOMPUTE,
            .rows = pass.rows(),
            .chunks = chunks,
            .workspace_bytes = working_bytes_,
            .flops = pass.ScoringFlops(),
            .held_bytes = sampled ? std::optional(sample_->bytes) : std::nullopt};
  }

  // In place of Forward, when the outputs are not needed again. False as for Probe.
  bool DrawAgain(const Pass& pass) {
    sampler_->ScoreTheRest();
    sampler_->DrawTheLast();
    return Finish(pass);
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    pass.MakeRoom(sample_->bytes / sizeof(Pick) * kWorkingBytesPerEntry);
    Sinks sinks = pass.gradients.Hidden();
    sinks.small = pass.gradients.Small();
    const Selection& selection = pass.Selected();
    if (!Settle(pass)) return std::nullopt;
    Work work{Execution::SAMPLED, selection.size(), 1, sample_->bytes};
    if (selection.size() == 0) {
      Clear(pass.backend, pass.gradients.Open());
      return work;
    }

    const std::string& weight = pass.task.model.weight;
    const bool may_export = pass.context.accept_entries && pass.Wants(weight);
    SparseGemms gemms(pass.scorer, pass.task, *pass.formula.scores(), *sample_, selection,
                      may_export);
    const bool exports =
        may_export && gemms.entries() * kEntryBytes < pass.wanted.at(weight).bytes();
    if (!exports) sinks.weight = pass.gradients.Weight();
    gemms.Multiply(sinks, exports);
    pass.gradients.JoinRanks();
    if (exports) gemms.Export(weight, pass.gradients.tensors());
    work.sampling = gemms.Estimate(sinks.hidden);
    work.flops = pass.GradientFlops(1) / pass.task.model.vocab * gemms.entries();
    return work;
  }

 private:
  bool Finish(const Pass& pass) {
    sample_ = sampler_->Finish();
    if (!sample_) pass.sampling.obstacle = sampler_->obstacle();
    sampler_.reset();
    return sample_ != nullptr;
  }

  // False, with an obstacle, if a last chunk that Forward did not wait for has outgrown its room.
  bool Settle(const Pass& pass) {
    Votes* votes = pass.context.votes;
    if (OnAll(votes, sample_->Settle(pass.backend))) return true;
    pass.sampling.obstacle =
        OnAll(votes, !sample_->cramped) ? SamplingReport::FLAT_ROWS : SamplingReport::WORKSPACE;
    return false;
  }

  std::optional<Sampler> sampler_;  // from Probe to Finish, within one pass
  std::shared_ptr<Sample> sample_;  // from then on
  int64_t working_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Plan> MakeSampledPlan(ForwardPass& pass) {
  auto plan = std::make_unique<SampledPlan>();
  return plan->Probe(pass, true) ? std::move(plan) : nullptr;
}

std::unique_ptr<Plan> SampleAgain(BackwardPass& pass) {
  // An attempt that failed may have left only some of the ranks with an obstacle.
  if (!OnAll(pass.context.votes, !pass.sampling.obstacle)) {
    pass.sampling.obstacle = pass.sampling.obstacle.value_or(SamplingReport::WORKSPACE);
    return nullptr;
  }
  auto plan = std::make_unique<SampledPlan>();
  return plan->Probe(pass, false) && plan->DrawAgain(pass) ? std::move(plan) : nullptr;
}

}  // namespace lossd
