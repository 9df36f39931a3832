// The step that a SequenceGroup returns.
#pragma once

#include "engine/sequence_group/whole_loss.h"
#include "lossd/executor.h"

namespace lossd {

// Passes the gradient of the whole loss on to the step that scored this rank's rows.
struct ShardStep : Step {
  ShardStep(std::shared_ptr<Step> scored, ScoreGradients of_scores)
      : scoring(std::move(scored)), gradients(std::move(of_scores)) {}

  std::vector<std::string> Needs() const override { return scoring->Needs(); }

  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                     const Context& context) override {
    return scoring->Backward(inputs, gradients.Upstream(upstream, context.placement), context);
  }

  const std::shared_ptr<Step> scoring;
  const ScoreGradients gradients;
};

}  // namespace lossd
