// The gradients that one Backward returns.
#pragma once

#include "engine/plans/rank_sums.h"
#include "engine/plans/sinks.h"

namespace lossd {

// Whether rows of the hidden gradient are added up in fp32 before they are rounded, as those that
// share a position and ranks' shares must be.
bool AddsHiddenRows(const Task& task, const BoundModel& model);

// Each gradient is allocated when a plan first asks for it, so that the plan may use its room until
// then. Where rows must still be added up, a plan is given fp32 sums to write instead, and Finish
// rounds them into the gradient.
class GradientBuffers {
 public:
  GradientBuffers(const Task& task, const BoundModel& model, const TensorMap& wanted,
                  const EngineContext& context);
  GradientBuffers(const GradientBuffers&) = delete;

  // These are uninitialised, and absent if the gradient is not wanted. The first sets only the
  // fields of the hidden gradient.
  Sinks Hidden();
  Matrix Weight();
  SmallSinks Small();
  Sinks Open();

  // For a plan that has allocated the weight gradient in Forward, to keep something in it. It is
  // used unless the caller places the gradient elsewhere.
  void OfferWeight(Tensor allocated) { offered_weight_ = std::move(allocated); }

  // Whether the hidden gradient has been allocated.
  bool has_hidden() const { return result_.tensors.contains(task_.model.hidden); }

  // Instead of the above, for a plan that has the unscaled fp32 sums already: `hidden` by task row
  // and added up over ranks, the others for this rank's slice. `scale` is one fp32 number on the
  // device.
  void TakeSums(Scratch hidden, const Matrix& weight, Scratch bias, Scratch adapter, Tensor scale);

  // Later work sees the hidden gradient added up over ranks.
  void JoinRanks();
  // Lets a plan write all gradients again. Their memory stays.
  void Discard();
  // For a plan that returns other tensors in place of a gradient.
  TensorMap& tensors() { return result_.tensors; }

  EngineGradients Finish();

 private:
  Matrix Output(const std::string& input);

  const Task& task_;
  const BoundModel& model_;
  const TensorMap& wanted_;
  const EngineContext& context_;
  EngineGradients result_;
  std::optional<Tensor> offered_weight_;
  Scratch hidden_sums_;
  Scratch bias_sums_;
  Scratch adapter_sums_;
  Tensor scale_;                       // of these three, or without data for 1
  std::optional<RankSum> over_ranks_;  // of `hidden_sums_`
};

}  // namespace lossd
