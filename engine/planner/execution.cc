#include "engine/planner/execution.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "kernels/backend.h"
#include "kernels/sets/top.h"

namespace lossd {

void CheckExecution(const Request& request) {
  const v1::Execution& execution = request.execution;
  RefuseMalformed(execution);
  if (execution.plan() == v1::Execution::DIRECT) {
    Refuse("execution.plan: got DIRECT, want AUTO or any other plan");
  }
  if (execution.plan() == v1::Execution::SAMPLED && !request.sampling &&
      !request.gradients.empty()) {
    Refuse("execution.plan: got SAMPLED, which needs a sampled backward mode");
  }
  if (execution.plan() == v1::Execution::FP8 && !request.fp8 && !request.gradients.empty()) {
    Refuse("execution.plan: got FP8, which needs the backward mode fp8");
  }
  if (request.fp8) RefuseMalformed(*request.fp8);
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

using v1::SamplingReport;

std::optional<SamplingReport::Obstacle> ObstacleTo(const Task& task,
                                                   const v1::Execution& execution) {
  if (task.kind != Task::Kind::kSoftmax) return SamplingReport::LOSS;
  if (task.smooths) return SamplingReport::LABEL_SMOOTHING;
  if (task.sets.any()) return SamplingReport::TOKEN_SETS;
  if (!task.temperatures.empty()) return SamplingReport::TEMPERATURES;
  if (!task.model.adapter.empty()) return SamplingReport::ADAPTER;
  if (execution.plan() != v1::Execution::AUTO && execution.plan() != v1::Execution::SAMPLED) {
    return SamplingReport::FORCED_PLAN;
  }
  return std::nullopt;
}

std::optional<v1::Fp8Report::Obstacle> Fp8ObstacleTo(const Task& task,
                                                     const v1::Execution& execution,
                                                     const Backend& backend) {
  using v1::Fp8Report;
  if (task.kind != Task::Kind::kSoftmax) return Fp8Report::LOSS;
  if (task.smooths) return Fp8Report::LABEL_SMOOTHING;
  if (task.sets.any()) return Fp8Report::TOKEN_SETS;
  if (!task.model.adapter.empty()) return Fp8Report::ADAPTER;
  const bool forced = execution.plan() == v1::Execution::FP8;
  if (!forced && execution.plan() != v1::Execution::AUTO) return Fp8Report::FORCED_PLAN;
  if (!backend.MultipliesFp8() || (!forced && backend.profile().fp8_speed == 0))
    return Fp8Report::DEVICE;
  return std::nullopt;
}

int64_t LargeOutputBytes(const Request& request) {
  const auto hidden = request.inputs.find(RolesOf(request.loss).model.hidden);
  if (hidden == request.inputs.end() || hidden->second.shape.empty()) return 0;
  const Shape& shape = hidden->second.shape;
  const int64_t tops = std::clamp<int64_t>(request.loss.logprobs().top_k(), 0, kMostTops);
  return Elements(std::span(shape).first(shape.size() - 1)) * tops * (8 + 4);
}

bool IsSmall(const Request& request, int64_t workspace_bytes) {
  const std::set<std::string> heads = HeadInputs(request.loss);
  double rows = 0;
  double row_bytes = 0;
  for (const auto& [name, tensor] : request.inputs) {
    if (heads.contains(name)) {
      row_bytes += 12.0 * tensor.rows();
    } else if (tensor.shape.size() > 1) {
      rows = std::max<double>(rows, tensor.rows());
      row_bytes += 8.0 * tensor.cols();
    }
  }
  // Row chunks hold an fp32 weight gradient however few the rows are, and tiny chunks take long.
  const v1::Execution& execution = request.execution;
  return rows * row_bytes <= workspace_bytes && execution.plan() != v1::Execution::ROW_CHUNKS &&
         !execution.has_max_rows() && !execution.has_max_columns();
}

}  // namespace lossd
