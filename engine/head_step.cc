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
  if (work.fp8) *report.mutable_fp8() = *work.fp8;
  return report;
}

class HeadStep : public LossStep {
 public:
  using LossStep::LossStep;

 private:
  EngineResult RunForward(const Call& call) override {
    needs_ = NeedsOf(call.inputs);
    const Reserve reserve = ReserveFor(call, true);
    set_state_ = nullptr;
    TensorMap outputs = ScorerOutputs(call.backend);
    const std::unique_ptr<Scorer> scorer = MakeScorer(call, reserve, outputs, true);
    ForwardPass pass(PassOf(call, reserve, *scorer));
    std::unique_ptr<Plan> plan = ChooseForward(pass);
    const Work work = plan->Forward(pass);
    if (work.held_bytes)
      slot_ = workspace_->Keep(std::move(plan), *work.held_bytes, work.borrowed_bytes);
    EngineResult result = pass.TakeResult();
    result.outputs.merge(outputs);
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
    const TensorMap no_outputs;
    const std::unique_ptr<Scorer> scorer = MakeScorer(call, reserve, no_outputs, false);
    BackwardPass pass(PassOf(call, reserve, *scorer), upstream);
    if (!plan) plan = ChooseBackward(pass);
    std::optional<Work> work = plan ? plan->Backward(pass) : std::nullopt;
    while (!work) {
      plan = nullptr;  // Recomputing needs the room.
      work = LastResort(pass)->Backward(pass);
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
      if (model->weight.empty()) continue;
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
            execution_, gradients_, sampling_, fp8_,     reserve};
  }

  // Zeros, which stay at masked positions.
  TensorMap ScorerOutputs(Backend& backend) const {
    TensorMap outputs;
    for (const auto& [name, declared] : task().outputs) {
      if (!declared.from_scorer) continue;
      const Tensor& tensor = outputs[name] = Allocated(backend, {declared.dtype, declared.shape});
      backend.Zero(tensor.data, tensor.bytes());
    }
    return outputs;
  }

  std::unique_ptr<Scorer> MakeScorer(const Call& call, const Reserve& reserve,
                                     const TensorMap& outputs, bool forward) {
    // A sampled Backward gathers rows from all over the weight, so it needs all of it cast.
    const bool samples = sampling_.options && !sampling_.obstacle;
    const GemmSettings settings{execution_.kernels(), samples ? 1 : reserve.cast_share,
                                reserve.split_bytes};
    const bool trains = !gradients_.empty();
    const ScorerInputs inputs{
        *loss_,  task(),     call.inputs, call.backend, call.context, settings, *formula_.scores(),
        outputs, set_state_, forward,     trains};
    if (task().kind == Task::Kind::kDistil) return MakeDistilScorer(inputs);
    // Top ids are a set only for the sake of their gradient.
    const bool has_sets = trains ? task().sets.any() : task().sets.given();
    return has_sets ? MakeSetScorer(inputs) : MakeSoftmaxScorer(inputs);
  }

  GemmNeeds needs_;
  std::shared_ptr<PlanSlot> slot_;
  std::shared_ptr<SetState> set_state_;
};

}  // namespace

std::shared_ptr<LossStep> MakeHeadStep(std::unique_ptr<Loss> loss, const Request& request,
                                       std::shared_ptr<Workspace> workspace) {
  return std::make_shared<HeadStep>(std::move(loss), request, std::move(workspace));
}

}  // namespace lossd
