#include "engine/runner.h"

#include "base/fail.h"
#include "engine/loss_step.h"
#include "engine/losses/registry.h"
#include "engine/losses/scores_only.h"
#include "engine/planner/execution.h"

namespace lossd {
namespace {

void RefuseRemoteHeads(const TensorMap& inputs) {
  for (const auto& [name, tensor] : inputs) {
    if (!tensor.head || tensor.data != nullptr) continue;
    Refuse("{}: got head '{}', which is on a server, want a tensor", name, tensor.head->name);
  }
}

// A client casts a weight before it sends it, which halves the bytes, and a server counts on that.
void RefuseCasts(const Task& task, const TensorMap& inputs) {
  for (const Model* model : task.models()) {
    if (model->weight.empty()) continue;
    const DType want = inputs.at(model->hidden).dtype;
    if (const DType got = inputs.at(model->weight).dtype; got != want) {
      Refuse("{}.dtype: got {}, want {} as in {}", model->weight, NameOf(got), NameOf(want),
             model->hidden);
    }
  }
}

// A head's hidden states are awaited block by block, as they are read.
void AwaitAllButRows(const Task& task, const TensorMap& inputs, const EngineContext& context) {
  if (!context.await) return;
  for (const auto& [name, tensor] : inputs) {
    const bool hidden = name == task.model.hidden || (task.other && name == task.other->hidden);
    if (!hidden || task.model.weight.empty()) context.await(name, tensor.bytes());
  }
}

}  // namespace

EngineResult StepRunner::Forward(const Request& request, const EngineContext& context) {
  CheckExecution(request);
  RefuseRemoteHeads(request.inputs);
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  auto [loss, warnings, unread] = MakeLoss(request.loss, request.inputs, *backend, context.await);
  if (request.scores_only) loss = ScoresOnly(*loss);
  if (context.served) RefuseCasts(loss->task(), request.inputs);
  AwaitAllButRows(loss->task(), request.inputs, context);
  const auto make = loss->task().model.weight.empty() ? MakeMatrixStep : MakeHeadStep;
  std::shared_ptr<LossStep> step = make(std::move(loss), request, WorkspaceOf(backend->device()));
  EngineResult result = step->Forward(request.inputs, context, *backend);
  result.warnings = std::move(warnings);
  if (!request.gradients.empty()) result.step = std::move(step);
  return result;
}

int64_t StepRunner::kept_bytes() const {
  const MutexLock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [device, workspace] : workspaces_) bytes += workspace->kept_bytes();
  return bytes;
}

std::shared_ptr<Workspace> StepRunner::WorkspaceOf(Device device) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Workspace>& workspace = workspaces_[device];
  if (!workspace) workspace = std::make_shared<Workspace>(workspace_bytes_);
  return workspace;
}

}  // namespace lossd
