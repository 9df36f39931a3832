// What the engine's two kinds of step share.
#pragma once

#include "engine/losses/loss.h"
#include "engine/workspace.h"
#include "lossd/executor.h"

namespace lossd {

// One attempt at a Forward or Backward.
struct Call {
  const TensorMap& inputs;
  const Context& context;
  Backend& backend;
  int64_t workspace_bytes;
};

class EngineStep : public Step {
 public:
  EngineStep(std::unique_ptr<Loss> loss, const Request& request,
             std::shared_ptr<Workspace> workspace);

  // Leaves `warnings` and `step` to the caller.
  Result Forward(const TensorMap& inputs, const Context& context, Backend& backend);
  std::vector<std::string> Needs() const final;
  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                     const Context& context) final;

 protected:
  // Both may run again after OutOfMemory.
  virtual Result RunForward(const Call& call) = 0;
  virtual Gradients RunBackward(const Call& call, const TensorMap& upstream) = 0;

  const Task& task() const { return loss_->task(); }
  bool Wants(const std::string& input) const { return gradients_.contains(input); }
  // The gradient of `input`, without memory.
  Tensor GradientLike(const std::string& input) const;

  // Enqueues work that a GPU does while it would otherwise wait for the host.
  using Meanwhile = std::function<void()>;

  // The loss's outputs, on the device. They and `scores_` are filled in stream order, so a trainer
  // goes on to its backward pass while the GPU is still scoring. Sets `outputs` and `ready`.
  Result EnqueueOutputs(const Pending& pending, Backend& backend,
                        const Meanwhile& meanwhile = nullptr) const;

  // Each row's row gradient for an upstream gradient of 1 on `output`.
  std::vector<RowGrad> UnitGrads(const std::string& output) const;
  // Each row's row gradient, for outputs that are scalars or shaped like the positions. Waits.
  std::vector<RowGrad> Seeds(const TensorMap& upstream, Backend& backend,
                             const Meanwhile& meanwhile = nullptr) const;

  const std::shared_ptr<const Loss> loss_;
  const std::map<std::string, DType> gradients_;
  const v1::Execution execution_;
  const std::shared_ptr<Workspace> workspace_;
  std::shared_ptr<Scores> scores_;
  const std::optional<v1::Sampling> sampling_;  // only if there are gradients
  std::optional<v1::SamplingReport::Obstacle> obstacle_;

 private:
  int64_t Allowed(int64_t bytes) const;
  void NoteSampling(v1::Report& report) const;
  // Enqueues `meanwhile`, and returns a stream that stands where `backend` stood before it.
  std::unique_ptr<Backend> Beside(Backend& backend, const Meanwhile& meanwhile) const;

  Device device_;
  TensorMap layouts_;  // the inputs that Backward reads again, without their memory
};

std::shared_ptr<EngineStep> MakeHeadStep(std::unique_ptr<Loss> loss, const Request& request,
                                         std::shared_ptr<Workspace> workspace);
std::shared_ptr<EngineStep> MakeMatrixStep(std::unique_ptr<Loss> loss, const Request& request,
                                           std::shared_ptr<Workspace> workspace);

}  // namespace lossd
