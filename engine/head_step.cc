// A step of a loss with a head. It asks the planner for a Plan, and leaves the rest to that.

#include "engine/loss_step.h"
#include "engine/planner/choose.h"

namespace lossd {
namespace {

v1::Report ReportOf(const Work& work, const Scorer& scorer) {
  v1::Report report;
  report.set_plan(work.plan);
  report.set_kernels(scorer.kernels());
  report.set_rows(work.rows);
  report.set_chunks(work.chunks);
  report.set_workspace_bytes(work.workspace_bytes);
  if (work.sampling) *report.mutable_sampling() = *work.sampling;
  return report;
}

class HeadStep : public LossStep {
 public:
  using LossStep::LossStep;

 private:
  EngineResult RunForward(const Call& call) override {
    const std::unique_ptr<Scorer> scorer = MakeScorer(call, true);
    ForwardPass pass(PassOf(call, *scorer));
    std::unique_ptr<Plan> plan = ChooseForward(pass);
    const Work work = plan->Forward(pass);
    if (work.held_bytes) slot_ = workspace_->Keep(std::move(plan), *work.held_bytes);
    EngineResult result = pass.TakeResult();
    result.report = ReportOf(work, *scorer);
    result.flops = work.flops;
    return result;
  }

  EngineGradients RunBackward(const Call& call, const TensorMap& upstream) override {
    // Taken out of the workspace's reach, and gone afterwards whatever happens.
    std::shared_ptr<Plan> plan = slot_ ? std::move(*slot_) : nullptr;
    slot_.reset();
    if (!OnAll(call.context.votes, plan != nullptr)) plan = nullptr;

    const std::unique_ptr<Scorer> scorer = MakeScorer(call, false);
    BackwardPass pass(PassOf(call, *scorer), upstream);
    if (!plan) plan = ChooseBackward(pass);
    std::optional<Work> work = plan ? plan->Backward(pass) : std::nullopt;
    if (!work) {
      plan = nullptr;  // Recomputing needs the room.
      work = LastResort()->Backward(pass);
    }
    EngineGradients gradients = pass.gradients.Finish();
    gradients.report = ReportOf(*work, *scorer);
    gradients.flops = work->flops;
    return gradients;
  }

  Pass PassOf(const Call& call, Scorer& scorer) {
    return {call, task(), scorer, formula_, *workspace_, execution_, gradients_, sampling_};
  }

  std::unique_ptr<Scorer> MakeScorer(const Call& call, bool forward) const {
    const ScorerInputs inputs{task(),       call.inputs,          call.backend,
                              call.context, execution_.kernels(), *formula_.scores(),
                              forward,      !gradients_.empty()};
    return task().kind == Task::Kind::kDistil ? MakeDistilScorer(inputs)
                                              : MakeSoftmaxScorer(inputs);
  }

  std::shared_ptr<PlanSlot> slot_;
};

}  // namespace

std::shared_ptr<LossStep> MakeHeadStep(std::unique_ptr<Loss> loss, const Request& request,
                                       std::shared_ptr<Workspace> workspace) {
  return std::make_shared<HeadStep>(std::move(loss), request, std::move(workspace));
}

}  // namespace lossd
