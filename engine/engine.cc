#include "lossd/engine.h"

#include "base/fail.h"
#include "engine/engine_step.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"

namespace lossd {
namespace {

void CheckExecution(const Request& request) {
  const v1::Execution& execution = request.execution;
  RefuseMalformed(execution);
  if (execution.plan() == v1::Execution::DIRECT) {
    Refuse("execution.plan: got DIRECT, want AUTO, KEEP, ROW_CHUNKS, RECOMPUTE or SAMPLED");
  }
  if (execution.plan() == v1::Execution::SAMPLED && !request.sampling &&
      !request.gradients.empty()) {
    Refuse("execution.plan: got SAMPLED, which needs a sampled backward mode");
  }
  if (request.sampling) {
    RefuseMalformed(*request.sampling);
    if (const double value = request.sampling->threshold(); value <= 0 || value > 1) {
      Refuse("threshold: got {}, want a probability above 0 and at most 1", value);
    }
  }
  if (execution.has_max_rows()) RequirePositive("max_rows", execution.max_rows());
  if (execution.has_max_columns()) RequirePositive("max_columns", execution.max_columns());
  if (execution.has_workspace_bytes()) RequirePositive("workspace", execution.workspace_bytes());
}

void RefuseRemoteHeads(const TensorMap& inputs) {
  for (const auto& [name, tensor] : inputs) {
    if (!tensor.head || tensor.data != nullptr) continue;
    Refuse("{}: got head '{}', which is on a server, want a tensor", name, tensor.head->name);
  }
}

// A head's hidden states are awaited block by block, as they are read.
void AwaitAllButRows(const Task& task, const TensorMap& inputs, const Context& context) {
  if (!context.await) return;
  for (const auto& [name, tensor] : inputs) {
    const bool hidden = name == task.model.hidden || (task.other && name == task.other->hidden);
    if (!hidden || task.model.weight.empty()) context.await(name, tensor.bytes());
  }
}

}  // namespace

Result Engine::Forward(const Request& request, const Context& context) {
  CheckExecution(request);
  RefuseRemoteHeads(request.inputs);
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  auto [loss, warnings, unread] = MakeLoss(request.loss, request.inputs, *backend, context.await);
  AwaitAllButRows(loss->task(), request.inputs, context);
  const auto make = loss->task().model.weight.empty() ? MakeMatrixStep : MakeHeadStep;
  std::shared_ptr<EngineStep> step = make(std::move(loss), request, WorkspaceOf(backend->device()));
  Result result = step->Forward(request.inputs, context, *backend);
  result.warnings = std::move(warnings);
  if (!request.gradients.empty()) result.step = std::move(step);
  return result;
}

int64_t Engine::kept_bytes() const {
  const std::lock_guard lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [device, workspace] : workspaces_) bytes += workspace->kept_bytes();
  return bytes;
}

std::shared_ptr<Workspace> Engine::WorkspaceOf(Device device) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Workspace>& workspace = workspaces_[device];
  if (!workspace) workspace = std::make_shared<Workspace>(workspace_bytes_);
  return workspace;
}

}  // namespace lossd
