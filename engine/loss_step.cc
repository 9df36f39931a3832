#include "engine/loss_step.h"

#include "base/fail.h"
#include "engine/losses/bad_step.h"
#include "engine/planner/budget.h"
#include "engine/planner/execution.h"

namespace lossd {
namespace {

bool IsPartOf(const Model& model, const std::string& name) {
  return !name.empty() && (name == model.hidden || name == model.weight || name == model.bias ||
                           name == model.adapter);
}

}  // namespace

LossStep::LossStep(std::unique_ptr<Loss> loss, const Request& request,
                   std::shared_ptr<Workspace> workspace)
    : loss_(std::move(loss)),
      execution_(request.execution),
      workspace_(std::move(workspace)),
      formula_(loss_, workspace_),
      sampling_{request.gradients.empty() ? std::nullopt : request.sampling},
      fp8_{request.fp8 && !request.gradients.empty()} {
  for (const auto& [name, dtype] : request.gradients) {
    if (!IsPartOf(task().model, name)) {
      Refuse("gradients: got '{}', want an input that is given and has a gradient, such as '{}'",
             name, task().model.hidden);
    }
    // A GEMM writes its operands' type or fp32, and a weight is cast to the hidden states' type.
    const DType own =
        request.inputs.at(name == task().model.weight ? task().model.hidden : name).dtype;
    if (dtype != own && dtype != DType::kF32) {
      Refuse("gradients['{}']: got {}, want float32 or {}", name, NameOf(dtype), NameOf(own));
    }
  }
  // A reference is only scored, but the gradient of the other losses depends on their second input.
  const bool reads_other = task().other && task().kind != Task::Kind::kSoftmax;
  for (const auto& [name, tensor] : request.inputs) {
    if (IsPartOf(task().model, name) || (reads_other && IsPartOf(*task().other, name))) {
      layouts_[name] = {.dtype = tensor.dtype,
                        .shape = tensor.shape,
                        .packed_rows = tensor.packed_rows,
                        .slice = tensor.slice};
    }
  }
  for (const auto& [name, dtype] : request.gradients) {
    (gradients_[name] = layouts_.at(name)).dtype = dtype;
  }
}

int64_t LossStep::DefaultBytes() const {
  if (execution_.workspace_bytes() > 0) return execution_.workspace_bytes();
  int64_t narrow = 0;
  int64_t wide = 0;
  for (const auto& [name, gradient] : gradients_) {
    (gradient.dtype == DType::kF32 ? wide : narrow) += gradient.held_bytes();
  }
  return DefaultWorkspace(narrow, wide, task().kind == Task::Kind::kDistil, execution_.plan()) +
         fp8_weight_bytes_;
}

int64_t LossStep::Allowed(int64_t bytes) const {
  return execution_.workspace_bytes() > 0 ? std::min(bytes, execution_.workspace_bytes()) : bytes;
}

void LossStep::NoteModes(v1::Report& report, bool backward) const {
  const auto note = [backward](auto& part, const auto& obstacle) {
    if (obstacle) return part.set_exact_because(*obstacle);
    if (!backward || part.has_entries_per_row()) return;
    part.set_entries_per_row(0);  // No row had a gradient.
    part.set_relative_error(0);
  };
  if (sampling_.options) note(*report.mutable_sampling(), sampling_.obstacle);
  if (fp8_.asked && (!sampling_.options || sampling_.obstacle))
    note(*report.mutable_fp8(), fp8_.obstacle);
}

void LossStep::NoteBadStep(const EngineContext& context, v1::Report& report) {
  const Scores& scores = *formula_.scores();
  if (context.served || noted_bad_step_ || !scores.inspected || !scores.bad) return;
  noted_bad_step_ = true;
  report.set_bad_step(Summary(Locate(task(), *scores.bad)));
}

EngineResult LossStep::Forward(const TensorMap& inputs, const EngineContext& context,
                               Backend& backend) {
  const ProfilerRange range(backend, "lossd forward");
  device_ = backend.device();
  const auto fp8_obstacle = Fp8ObstacleTo(task(), execution_, backend);
  if (fp8_.asked && !fp8_obstacle) {
    const Tensor& weight = layouts_.at(task().model.weight);
    fp8_weight_bytes_ = weight.held_bytes() / SizeOf(weight.dtype);
  }
  EngineResult result;
  workspace_->Run(context, DefaultBytes(), [&](int64_t bytes) {
    formula_ = Formula(loss_, workspace_);
    sampling_.obstacle = ObstacleTo(task(), execution_);
    fp8_.obstacle = fp8_obstacle;
    result = RunForward({inputs, context, backend, Allowed(bytes)});
  });
  NoteModes(result.report, false);
  NoteBadStep(context, result.report);
  result.loss = loss_;
  result.scores = formula_.scores();
  return result;
}

std::vector<std::string> LossStep::Needs() const {
  std::vector<std::string> names;
  names.reserve(layouts_.size());
  for (const auto& [name, layout] : layouts_) names.push_back(name);
  return names;
}

EngineGradients LossStep::Backward(const TensorMap& inputs, const TensorMap& upstream,
                                   const EngineContext& context) {
  if (context.placement.device != device_) {
    Refuse("device: got {}, want {} as in Forward", context.placement.device.name(),
           device_.name());
  }
  for (const auto& [name, layout] : layouts_) {
    const auto found = inputs.find(name);
    if (found == inputs.end()) continue;  // refused later, if it turns out to be needed
    if (found->second.dtype != layout.dtype || found->second.shape != layout.shape ||
        found->second.packed_rows != layout.packed_rows) {
      Refuse("{}: got another tensor in Backward, want {} {} as in Forward", name,
             NameOf(layout.dtype), Describe(layout.shape));
    }
  }
  for (const auto& [name, tensor] : upstream) {
    const auto found = task().outputs.find(name);
    if (found == task().outputs.end() || !found->second.differentiable) {
      Refuse("upstream: got '{}', want an output that has a gradient", name);
    }
    if (tensor.shape != found->second.shape || tensor.packed_rows) {
      Refuse("upstream['{}'].shape: got {}, want {}, not packed", name, Describe(tensor.shape),
             Describe(found->second.shape));
    }
    if (!tensor.device.is_cpu() && tensor.device != device_) {
      Refuse("upstream['{}']: got a tensor on {}, want {}", name, tensor.device.name(),
             device_.name());
    }
  }
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  const ProfilerRange range(*backend, "lossd backward");
  EngineGradients gradients;
  workspace_->Run(context, DefaultBytes(), [&](int64_t bytes) {
    gradients = RunBackward({inputs, context, *backend, Allowed(bytes)}, upstream);
  });
  NoteModes(gradients.report, true);
  NoteBadStep(context, gradients.report);
  return gradients;
}

}  // namespace lossd
