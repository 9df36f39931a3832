#include "engine/engine_step.h"

#include "base/fail.h"
#include "engine/plans/sample.h"

namespace lossd {
namespace {

bool IsPartOf(const Model& model, const std::string& name) {
  return !name.empty() && (name == model.hidden || name == model.weight || name == model.bias);
}

}  // namespace

EngineStep::EngineStep(std::unique_ptr<Loss> loss, const Request& request,
                       std::shared_ptr<Workspace> workspace)
    : loss_(std::move(loss)),
      gradients_(request.gradients),
      execution_(request.execution),
      workspace_(std::move(workspace)),
      sampling_(gradients_.empty() ? std::nullopt : request.sampling) {
  for (const auto& [name, dtype] : gradients_) {
    if (!IsPartOf(task().model, name)) {
      Refuse("gradients: got '{}', want an input that is given and has a gradient, such as '{}'",
             name, task().model.hidden);
    }
    if (const DType own = request.inputs.at(name).dtype; dtype != own && dtype != DType::kF32) {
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
}

int64_t EngineStep::Allowed(int64_t bytes) const {
  return execution_.workspace_bytes() > 0 ? std::min(bytes, execution_.workspace_bytes()) : bytes;
}

void EngineStep::NoteSampling(v1::Report& report) const {
  if (!sampling_) return;
  v1::SamplingReport& sampling = *report.mutable_sampling();
  if (obstacle_) sampling.set_exact_because(*obstacle_);
}

Result EngineStep::Forward(const TensorMap& inputs, const Context& context, Backend& backend) {
  device_ = backend.device();
  Result result;
  workspace_->Run(context, [&](int64_t bytes) {
    scores_ = std::make_shared<Scores>();
    obstacle_ = ObstacleTo(task(), execution_);
    result = RunForward({inputs, context, backend, Allowed(bytes)});
  });
  NoteSampling(result.report);
  result.loss = loss_;
  result.scores = scores_;
  return result;
}

std::vector<std::string> EngineStep::Needs() const {
  std::vector<std::string> names;
  names.reserve(layouts_.size());
  for (const auto& [name, layout] : layouts_) names.push_back(name);
  return names;
}

Gradients EngineStep::Backward(const TensorMap& inputs, const TensorMap& upstream,
                               const Context& context) {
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
    const auto found = task().differentiable.find(name);
    if (found == task().differentiable.end()) {
      Refuse("upstream: got '{}', want an output that has a gradient", name);
    }
    if (tensor.shape != found->second || tensor.packed_rows) {
      Refuse("upstream['{}'].shape: got {}, want {}, not packed", name, Describe(tensor.shape),
             Describe(found->second));
    }
    if (!tensor.device.is_cpu() && tensor.device != device_) {
      Refuse("upstream['{}']: got a tensor on {}, want {}", name, tensor.device.name(),
             device_.name());
    }
  }
  const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
  Gradients gradients;
  workspace_->Run(context, [&](int64_t bytes) {
    gradients = RunBackward({inputs, context, *backend, Allowed(bytes)}, upstream);
  });
  NoteSampling(gradients.report);
  if (sampling_ && !obstacle_ && !gradients.report.sampling().has_entries_per_row()) {
    gradients.report.mutable_sampling()->set_entries_per_row(0);  // No row had a gradient.
    gradients.report.mutable_sampling()->set_relative_error(0);
  }
  return gradients;
}

Tensor EngineStep::GradientLike(const std::string& input) const {
  Tensor tensor = layouts_.at(input);
  tensor.dtype = gradients_.at(input);
  return tensor;
}

std::unique_ptr<Backend> EngineStep::Beside(Backend& backend, const Meanwhile& meanwhile) const {
  std::unique_ptr<Backend> side = workspace_->OpenSide(device_);
  side->WaitFor(*backend.Record());
  meanwhile();
  return side;
}

Result EngineStep::EnqueueOutputs(const Pending& pending, Backend& backend,
                                  const Meanwhile& meanwhile) const {
  // Run on whatever the scores hold now, only for the outputs' names, types and shapes.
  TensorMap outputs = loss_->Outputs(*scores_);
  HostTask formula{pending.fetches, {}, [loss = loss_, scores = scores_](auto spans) {
                     auto to = spans.begin();
                     for (const auto& [name, tensor] : loss->Outputs(*scores)) {
                       std::copy_n(static_cast<const char*>(tensor.data), tensor.bytes(),
                                   (to++)->data());
                     }
                   }};
  for (auto& [name, tensor] : outputs) {
    tensor = Allocated(backend, tensor);
    formula.outputs.emplace_back(static_cast<char*>(tensor.data), tensor.bytes());
  }
  if (!meanwhile) {
    backend.Enqueue(std::move(formula));
    return {std::move(outputs)};
  }
  const std::unique_ptr<Backend> side = Beside(backend, meanwhile);
  side->Enqueue(std::move(formula));
  Result result{.outputs = std::move(outputs), .ready = side->Record()};
  backend.WaitFor(*result.ready);
  return result;
}

std::vector<RowGrad> EngineStep::UnitGrads(const std::string& output) const {
  std::vector<RowGrad> grads(task().rows());
  loss_->Differentiate(output, {0, task().rows()}, *scores_, grads);
  return grads;
}

std::vector<RowGrad> EngineStep::Seeds(const TensorMap& upstream, Backend& backend,
                                       const Meanwhile& meanwhile) const {
  const std::unique_ptr<Backend> side = meanwhile ? Beside(backend, meanwhile) : nullptr;
  Backend& reader = side ? *side : backend;
  // Allocated and touched before the wait, after which every microsecond leaves the GPU idle.
  std::vector<RowGrad> grads(task().rows());
  std::vector<RowGrad> unit;
  for (const auto& [name, tensor] : upstream) {
    unit.assign(task().rows(), {});
    if (tensor.device.is_cpu() || tensor.bytes() == 0) reader.Synchronize();  // for the scores
    const std::vector<double> factors = Convert<double>(OnHost(reader, tensor));
    loss_->Differentiate(name, {0, task().rows()}, *scores_, unit);
    for (int64_t row = 0; row < task().rows(); ++row) {
      grads[row].AddScaled(unit[row], factors[tensor.shape.empty() ? 0 : task().positions[row]]);
    }
  }
  return grads;
}

}  // namespace lossd
