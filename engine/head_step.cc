// A step of a loss with a head. It asks the planner for a Plan, and leaves the rest to that.

#include "engine/loss_step.h"
#include "engine/planner/choose.h"

namespace lossd {
namespace {

v1::Report ReportOf(const Work& work, const Pass& pass) {
  v1::Report report;
  report.set_plan(work.plan);
  report.set_kernels(pass.scorer.kernels());
  report.set_rows(work.rows);
  report.set_chunks(work.chunks);
  report.set_workspace_bytes(work.workspace_bytes + pass.reserve.counted);
  if (work.sampling) *report.mutable_sampling() = *work.sampling;
  return report;
}

class HeadStep : public LossStep {
 public:
  using LossStep::LossStep;

 private:
  EngineResult RunForward(const Call& call) override {
    needs_ = NeedsOf(call.inputs);
    const Reserve reserve = ReserveFor(call, true);
    const std::unique_ptr<Scorer> scorer = MakeScorer(call, reserve, true);
    ForwardPass pass(PassOf(call, reserve, *scorer));
    std::unique_ptr<Plan> plan = ChooseForward(pass);
    const Work work = plan->Forward(pass);
    if (work.held_bytes)
      slot_ = workspace_->Keep(std::move(plan), *work.held_bytes, work.borrowed_bytes);
    EngineResult result = pass.TakeResult();
    result.report = ReportOf(work, pass);
    result.flops = work.flops;
    return result;
  }

  EngineGradients RunBackward(const Call& call, const TensorMap& upstream) override {
    // Taken out of the workspace's reach, and gone afterwards whatever happens.
    std::shared_ptr<Plan> plan = slot_ ? std::move(*slot_) : nullptr;
    slot_.reset();
    if (!OnAll(call.context.votes, plan != nullptr)) plan = nullptr;

    const Reserve reserve = ReserveFor(call, false);
    const std::unique_ptr<Scorer> scorer = MakeScorer(call, reserve, false);
    BackwardPass pass(PassOf(call, reserve, *scorer), upstream);
    if (!plan) plan = ChooseBackward(pass);
    std::optional<Work> work = plan ? plan->Backward(pass) : std::nullopt;
    if (!work) {
      plan = nullptr;  // Recomputing needs the room.
      work = LastResort()->Backward(pass);
    }
    EngineGradients gradients = pass.gradients.Finish();
    gradients.report = ReportOf(*work, pass);
    gradients.flops = work->flops;
    return gradients;
  }

  GemmNeeds NeedsOf(const TensorMap& inputs) const {
    GemmNeeds needs{.trains = !gradients_.empty(), .rows = task().rows()};
    for (const auto& [name, gradient] : gradients_) needs.gradient_bytes += gradient.held_bytes();
    for (const Model* model : task().models()) {
      const DType compute = inputs.at(model->hidden).dtype;
      const Matrix weight = MatrixOf(inputs.at(model->weight));
      if (weight.dtype != compute)
        needs.cast_bytes += Scratch::Bytes(compute, weight.rows, weight.cols);
      if (compute == DType::kF32)
        needs.fp32_weights = std::max(needs.fp32_weights, weight.rows * weight.cols);
    }
    return needs;
  }

  Reserve ReserveFor(const Call& call, bool forward) const {
    return PlanReserve(needs_, call.backend.profile(), call.workspace_bytes, forward);
  }

  Pass PassOf(Call call, const Reserve& reserve, Scorer& scorer) {
    call.workspace_bytes -= reserve.counted;
    return {call,       task(),     scorer,    formula_, *workspace_,
            execution_, gradients_, sampling_, reserve};
  }

  std::unique_ptr<Scorer> MakeScorer(const Call& call, const Reserve& reserve, bool forward) const {
    // A sampled Backward gathers rows from all over the weight, so it needs all of it cast.
    const bool samples = sampling_.options && !sampling_.obstacle;
    const GemmSettings settings{execution_.kernels(), samples ? 1 : reserve.cast_share,
                                reserve.split_bytes};
    const ScorerInputs inputs{task(),   call.inputs,        call.backend, call.context,
                              settings, *formula_.scores(), forward,      !gradients_.empty()};
    return task().kind == Task::Kind::kDistil ? MakeDistilScorer(inputs)
                                              : MakeSoftmaxScorer(inputs);
  }

  GemmNeeds needs_;
  std::shared_ptr<PlanSlot> slot_;
};

}  // namespace

std::shared_ptr<LossStep> MakeHeadStep(std::unique_ptr<Loss> loss, const Request& request,
                                       std::shared_ptr<Workspace> workspace) {
  return std::make_shared<HeadStep>(std::move(loss), request, std::move(workspace));
}

}  // namespace lossd
