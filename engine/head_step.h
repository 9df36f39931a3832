// A step of a loss with a head, under each of the plans.
#pragma once

#include "engine/engine_step.h"
#include "engine/plans/products.h"
#include "engine/plans/rank_sums.h"
#include "engine/plans/sample.h"

namespace lossd {

class HeadStep : public EngineStep {
 public:
  using EngineStep::EngineStep;

 private:
  using Execution = v1::Execution;

  Result RunForward(const Call& call) override;
  Gradients RunBackward(const Call& call, const TensorMap& upstream) override;

  int64_t PauseRows(const BoundModel& model) const;
  // See Plan::early_rows.
  static Meanwhile Early(const BoundModel& model, const Cache& cache, RowRange rows);
  // Scores and differentiates a chunk at a time, summing the gradients of the unscaled loss.
  int64_t RunChunks(Scorer& scorer, Cache& sums);
  // Adds the gradient of `input` to `result`, uninitialised. Absent if it is not wanted.
  Matrix Output(const Call& call, const std::string& input, Gradients& result) const;
  // From the kept matrix if it can serve, else by recomputing.
  v1::Report Multiply(const Call& call, Scorer& scorer, const std::vector<RowGrad>& grads,
                      Scratch kept, Scratch early, const Sinks& sinks);
  std::unique_ptr<Scorer> MakeScorer(const Call& call, bool forward);
  Problem ProblemOf(const Scorer& scorer, int64_t rows) const;
  static v1::Report ReportOf(Execution::Plan plan, const Scorer& scorer, int64_t rows,
                             int64_t chunks, int64_t bytes);

  // The sampled plan, in head_step_sampled.cc.

  // Nothing, and an obstacle, if the step is better run by an exact plan from the start.
  std::optional<Result> RunSampled(const Call& call, Scorer& scorer);
  // A sampler past its first chunk, or an obstacle. Leaves `plan_` at recomputing.
  std::optional<Sampler> Probe(const Call& call, Scorer& scorer, bool may_defer);
  // For a second Backward, or after eviction. Null if there is an obstacle, old or new.
  std::shared_ptr<Sample> SampleAgain(const Call& call, Scorer& scorer);
  // False, and an obstacle, if a last chunk that Forward did not wait for has outgrown its room.
  bool Settled(const Call& call, Sample& sample);
  // Adds the weight's gradient, or the entries for it, and the report to `result`.
  void MultiplySample(const Call& call, const Scorer& scorer, const std::vector<RowGrad>& grads,
                      const Sample& sample, Sinks sinks, RankSum& across, Gradients& result) const;

  Plan plan_{};
  std::shared_ptr<Cache> cache_;
  int64_t summed_rows_ = 0;  // rows that have a gradient in the row-chunk plan's sums
};

}  // namespace lossd
