#include "engine/formula.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/losses/bad_step.h"

namespace lossd {
namespace {

// Fills `room`, which has one span for each output of the formula, in the order of their names.
void WriteOutputs(const Loss& loss, Scores& scores, std::span<const std::span<char>> room) {
  const TensorMap outputs = loss.Outputs(scores);
  std::map<std::string, Output> declared = loss.task().outputs;
  std::erase_if(declared, [](const auto& output) { return output.second.from_scorer; });
  const auto matches = [](const auto& got, const auto& want) {
    return got.first == want.first && got.second.dtype == want.second.dtype &&
           got.second.shape == want.second.shape;
  };
  if (!std::ranges::equal(outputs, declared, matches)) {
    Fail(Code::kInternal, "a formula's outputs are not those that its loss declared");
  }
  auto to = room.begin();
  for (const auto& [name, tensor] : outputs) {
    std::copy_n(static_cast<const char*>(tensor.data), tensor.bytes(), (to++)->data());
  }
  Inspect(loss, outputs, scores);
}

}  // namespace

std::unique_ptr<Backend> Formula::Fork(Backend& backend, const Overlap& overlap) const {
  std::unique_ptr<Backend> side = workspace_->OpenSide(backend.device());
  side->WaitFor(*backend.Record());
  overlap();
  return side;
}

EngineResult Formula::EnqueueOutputs(const Pending& pending, Backend& backend,
                                     const Overlap& overlap) const {
  const ProfilerRange range(backend, "lossd outputs");
  HostTask formula{pending.fetches, {}, [loss = loss_, scores = scores_](auto room) {
                     WriteOutputs(*loss, *scores, room);
                   }};
  formula.on_failure = [scores = scores_](std::exception_ptr error) {
    scores->failure = std::move(error);
  };
  TensorMap outputs;
  for (const auto& [name, declared] : task().outputs) {
    if (declared.from_scorer) continue;
    const Tensor& tensor = outputs[name] = Allocated(backend, {declared.dtype, declared.shape});
    formula.outputs.emplace_back(static_cast<char*>(tensor.data), tensor.bytes());
  }
  if (!overlap) {
    backend.Enqueue(std::move(formula));
    return {std::move(outputs)};
  }
  const std::unique_ptr<Backend> side = Fork(backend, overlap);
  side->Enqueue(std::move(formula));
  EngineResult result{.outputs = std::move(outputs), .ready = side->Record()};
  backend.WaitFor(*result.ready);
  return result;
}

std::vector<RowGrad> Formula::UnitGrads(const std::string& output) const {
  std::vector<RowGrad> grads(task().rows());
  loss_->Differentiate(output, {0, task().rows()}, *scores_, grads);
  return grads;
}

std::vector<RowGrad> Formula::RowGrads(const TensorMap& upstream, Backend& backend,
                                       const Overlap& overlap) const {
  const ProfilerRange range(backend, "lossd row gradients");
  // Allocated and touched before any wait, after which every microsecond leaves the GPU idle.
  std::vector<RowGrad> grads(task().rows());
  std::vector<RowGrad> unit(task().rows());
  const std::unique_ptr<Backend> side = overlap ? Fork(backend, overlap) : nullptr;
  Backend& reader = side ? *side : backend;
  for (const auto& [name, tensor] : upstream) {
    if (task().outputs.at(name).from_scorer) continue;
    unit.assign(task().rows(), {});
    if (tensor.device.is_cpu() || tensor.bytes() == 0) reader.Synchronize();  // for the scores
    const std::vector<double> factors = Convert<double>(OnHost(reader, tensor));
    scores_->RethrowFailure();
    loss_->Differentiate(name, {0, task().rows()}, *scores_, unit);
    for (int64_t row = 0; row < task().rows(); ++row) {
      grads[row].AddScaled(unit[row], factors[tensor.shape.empty() ? 0 : task().positions[row]]);
    }
  }
  return grads;
}

}  // namespace lossd
