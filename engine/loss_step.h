// What the engine's two kinds of step share: the checks around a pass, and the retries.
#pragma once

#include "engine/formula.h"

namespace lossd {

// One attempt at a Forward or Backward.
struct Call {
  const TensorMap& inputs;
  const EngineContext& context;
  Backend& backend;
  int64_t workspace_bytes;
};

// Whether a step's gradients are sampled, and if they were asked to be but are not, why.
struct SamplingState {
  std::optional<v1::Sampling> options;  // only if there are gradients
  std::optional<v1::SamplingReport::Obstacle> obstacle = std::nullopt;
};

// Likewise for FP8, which is tried only where the step is not sampled.
struct Fp8State {
  bool asked;  // and there are gradients
  std::optional<v1::Fp8Report::Obstacle> obstacle = std::nullopt;
};

// Owned by whoever holds the result of its Forward, and used by one thread at a time.
class LossStep : public EngineStep {
 public:
  LossStep(std::unique_ptr<Loss> loss, const Request& request,
           std::shared_ptr<Workspace> workspace);

  // Leaves `warnings` and `step` to the caller.
  EngineResult Forward(const TensorMap& inputs, const EngineContext& context, Backend& backend);
  std::vector<std::string> Needs() const final;
  using EngineStep::Backward;
  EngineGradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                           const EngineContext& context) final;

 protected:
  // Both may run again after OutOfMemory.
  virtual EngineResult RunForward(const Call& call) = 0;
  virtual EngineGradients RunBackward(const Call& call, const TensorMap& upstream) = 0;

  const Task& task() const { return loss_->task(); }

  const std::shared_ptr<const Loss> loss_;
  const v1::Execution execution_;
  const std::shared_ptr<Workspace> workspace_;
  TensorMap gradients_;  // those that were asked for, by input, without memory
  Formula formula_;
  SamplingState sampling_;
  Fp8State fp8_;

 private:
  // The workspace if the engine has no limit of its own.
  int64_t DefaultBytes() const;
  int64_t Allowed(int64_t bytes) const;
  // Sets Report.sampling and Report.fp8, as far as the plan has not.
  void NoteModes(v1::Report& report, bool backward) const;
  // Sets Report.bad_step, at most once a step. Never waits.
  void NoteBadStep(const EngineContext& context, v1::Report& report);

  Device device_;
  int64_t fp8_weight_bytes_ = 0;  // that the default workspace gains
  bool noted_bad_step_ = false;
  TensorMap layouts_;  // the inputs that Backward reads again, without their memory
};

// For a loss with a head, and for one on given [N, V] matrices.
std::shared_ptr<LossStep> MakeHeadStep(std::unique_ptr<Loss> loss, const Request& request,
                                       std::shared_ptr<Workspace> workspace);
std::shared_ptr<LossStep> MakeMatrixStep(std::unique_ptr<Loss> loss, const Request& request,
                                         std::shared_ptr<Workspace> workspace);

}  // namespace lossd
