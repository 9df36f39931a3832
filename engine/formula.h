// Runs a loss's formula on the host, in step with a device's stream.
#pragma once

#include "engine/losses/loss.h"
#include "engine/workspace.h"
#include "kernels/arrays.h"

namespace lossd {

// Enqueues work for a GPU to do while it would otherwise wait for the host.
using Overlap = std::function<void()>;

// A step's Loss with the Scores that it reads. Made anew for each attempt at a Forward.
class Formula {
 public:
  Formula(std::shared_ptr<const Loss> loss, std::shared_ptr<Workspace> workspace)
      : loss_(std::move(loss)), workspace_(std::move(workspace)) {}

  const Loss& loss() const { return *loss_; }
  const std::shared_ptr<Scores>& scores() const { return scores_; }

  // The loss's outputs, on the device. They and the scores are filled in stream order, so a trainer
  // goes on to its backward pass while the GPU is still scoring. Sets `outputs`, and with an
  // overlap `ready`.
  EngineResult EnqueueOutputs(const Pending& pending, Backend& backend,
                              const Overlap& overlap = nullptr) const;

  // Each row's gradient for an upstream gradient of 1 on `output`.
  std::vector<RowGrad> UnitGrads(const std::string& output) const;
  // Each row's gradient, for outputs that are scalars or shaped like the positions. Waits for the
  // scores and for `upstream`, but not for the overlap.
  std::vector<RowGrad> RowGrads(const TensorMap& upstream, Backend& backend,
                                const Overlap& overlap = nullptr) const;

  // Enqueues `overlap`, and returns a second stream that stands where `backend` stood before it.
  std::unique_ptr<Backend> Fork(Backend& backend, const Overlap& overlap) const;

 private:
  const Task& task() const { return loss_->task(); }

  std::shared_ptr<const Loss> loss_;
  std::shared_ptr<Workspace> workspace_;
  std::shared_ptr<Scores> scores_ = std::make_shared<Scores>();
};

}  // namespace lossd
