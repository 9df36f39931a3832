// The sampled plan, and its ways back to the exact ones.

#include "engine/head_step.h"
#include "engine/plans/sparse_products.h"
#include "engine/scorers/logit_sums.h"

namespace lossd {

std::optional<Result> HeadStep::RunSampled(const Call& call, Scorer& scorer) {
  std::optional<Sampler> sampler = Probe(call, scorer, true);
  if (!sampler) return {};
  Pending pending = sampler->ScoreTheRest();
  if (task().logit_sums) EnqueueLogitSums(task(), call.inputs, scorer.model(), *scores_, pending);
  Result result = EnqueueOutputs(pending, call.backend, [&] { sampler->DrawTheLast(); });
  result.ready = nullptr;
  const std::shared_ptr<Sample> sample = sampler->Finish();
  if (sample) {
    plan_.kind = Execution::SAMPLED;
    plan_.held_bytes = sample->bytes;
    cache_ = workspace_->Keep({.sample = sample, .bytes = sample->bytes});
  } else {
    obstacle_ = sampler->obstacle();
  }
  result.report =
      ReportOf(plan_.kind, scorer, task().rows(), sampler->chunks(), plan_.working_bytes);
  return result;
}

std::optional<Sampler> HeadStep::Probe(const Call& call, Scorer& scorer, bool may_defer) {
  std::optional<SamplePlan> plan = Agreed(
      call.context.ranks, PlanSample(ProblemOf(scorer, task().rows()), sampling_->threshold(),
                                     call.workspace_bytes, execution_));
  plan_ = {.kind = Execution::RECOMPUTE, .working_bytes = plan ? plan->working_bytes : 0};
  if (!plan) {
    obstacle_ = v1::SamplingReport::WORKSPACE;
    return {};
  }
  plan->defers = plan->defers && may_defer;
  workspace_->MakeRoom(plan->working_bytes);
  Sampler sampler(scorer, task().rows(), *sampling_, *plan,
                  workspace_->OpenSide(call.backend.device()));
  if (sampler.Probe()) return sampler;
  obstacle_ = sampler.obstacle();
  return {};
}

std::shared_ptr<Sample> HeadStep::SampleAgain(const Call& call, Scorer& scorer) {
  // An attempt that failed may have left only some of the ranks with an obstacle.
  if (!OnAll(call.context.ranks, !obstacle_)) {
    obstacle_ = obstacle_.value_or(v1::SamplingReport::WORKSPACE);
    return nullptr;
  }
  std::optional<Sampler> sampler = Probe(call, scorer, false);
  if (!sampler) return nullptr;
  sampler->ScoreTheRest();
  sampler->DrawTheLast();
  std::shared_ptr<Sample> sample = sampler->Finish();
  if (!sample) obstacle_ = sampler->obstacle();
  return sample;
}

bool HeadStep::Settled(const Call& call, Sample& sample) {
  if (OnAll(call.context.ranks, sample.Settle(call.backend))) return true;
  obstacle_ = OnAll(call.context.ranks, !sample.cramped) ? v1::SamplingReport::FLAT_ROWS
                                                         : v1::SamplingReport::WORKSPACE;
  return false;
}

void HeadStep::MultiplySample(const Call& call, const Scorer& scorer,
                              const std::vector<RowGrad>& grads, const Sample& sample, Sinks sinks,
                              RankSum& across, Gradients& result) const {
  const std::string& weight = task().model.weight;
  const Selection selection = Select({0, task().rows()}, grads, call.context.ranks);
  result.report = ReportOf(Execution::SAMPLED, scorer, selection.size(), 1, sample.bytes);
  if (selection.size() == 0) {
    sinks.weight = Output(call, weight, result);
    Clear(call.backend, sinks);
    return across.Finish();
  }
  const bool may_export = call.context.accept_entries && Wants(weight);
  SparseProducts products(scorer, task(), *scores_, sample, selection, may_export);
  const bool exports =
      may_export && products.entries() * kEntryBytes < GradientLike(weight).bytes();
  if (!exports) sinks.weight = Output(call, weight, result);
  products.Multiply(sinks, exports);
  across.Finish();
  if (exports) products.Export(weight, result.tensors);
  *result.report.mutable_sampling() = products.Estimate(sinks.hidden);
}

}  // namespace lossd
