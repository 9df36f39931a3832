#include "engine/losses/registry.h"

#include "base/fail.h"
#include "engine/losses/options.h"

namespace lossd {
namespace {

const LossKind& Find(const v1::Loss& options) {
  static const std::map<v1::Loss::KindCase, const LossKind*> table = {
      {v1::Loss::kLogprobs, &kinds::kLogprobs},
      {v1::Loss::kGrpo, &kinds::kGrpo},
      {v1::Loss::kDpo, &kinds::kDpo},
      {v1::Loss::kCpo, &kinds::kCpo},
      {v1::Loss::kSimpo, &kinds::kSimpo},
      {v1::Loss::kOrpo, &kinds::kOrpo},
      {v1::Loss::kKto, &kinds::kKto},
      {v1::Loss::kLinearCrossEntropy, &kinds::kLinearCrossEntropy},
      {v1::Loss::kDistilJsd, &kinds::kDistilJsd},
      {v1::Loss::kDistilCosine, &kinds::kDistilCosine},
      {v1::Loss::kLinearJsd, &kinds::kLinearJsd},
      {v1::Loss::kDivergence, &kinds::kDivergence},
      {v1::Loss::kCrossEntropy, &kinds::kCrossEntropy},
      {v1::Loss::kKlDiv, &kinds::kKlDiv},
      {v1::Loss::kJsd, &kinds::kJsd},
      {v1::Loss::kTvd, &kinds::kTvd},
      {v1::Loss::kLinearKlDiv, &kinds::kLinearKlDiv},
      {v1::Loss::kCeTvd, &kinds::kCeTvd},
      {v1::Loss::kTopKDistillation, &kinds::kTopKDistillation},
      {v1::Loss::kScoreCentering, &kinds::kScoreCentering},
  };
  const auto found = table.find(options.kind_case());
  if (found == table.end()) Refuse("loss: got nothing, want one kind of loss, such as grpo");
  return *found->second;
}

const google::protobuf::FieldDescriptor* FieldOf(const v1::Loss& options) {
  return v1::Loss::descriptor()->FindFieldByNumber(options.kind_case());
}

const google::protobuf::Message& OptionsOf(const v1::Loss& options) {
  return v1::Loss::GetReflection()->GetMessage(options, FieldOf(options));
}

void RefuseMisplacedHeads(const TensorMap& tensors, const std::set<std::string>& heads) {
  for (const auto& [name, tensor] : tensors) {
    if (heads.contains(name)) continue;
    if (tensor.head) Refuse("{}: got head '{}', want a tensor", name, tensor.head->name);
    if (tensor.slice) Refuse("{}: got a stored head, which is sharded, want a tensor", name);
  }
}

// Packed hidden states must hold exactly the live rows.
void CheckPacking(const Task& task, const TensorMap& tensors) {
  for (const Model* model : task.models()) {
    const std::string& name = model->hidden;
    const Tensor& tensor = tensors.at(name);
    if (!tensor.packed_rows) continue;
    if (const int64_t live = std::ssize(task.LivePositions()); *tensor.packed_rows != live) {
      Refuse("{}.packed_rows: got {}, want the {} live positions", name, *tensor.packed_rows, live);
    }
  }
}

}  // namespace

std::string NameOf(const v1::Loss& options) {
  return FieldOf(options) != nullptr ? FieldOf(options)->name() : "";
}

Roles RolesOf(const v1::Loss& options) {
  return FieldOf(options) != nullptr ? Find(options).roles(options) : Roles();
}

std::set<std::string> HeadInputs(const v1::Loss& options) {
  const Roles roles = RolesOf(options);
  std::set<std::string> names{roles.model.weight, roles.other.weight};
  names.erase("");
  return names;
}

Warnings CheckOptions(const v1::Loss& options) {
  RefuseMalformed(options);
  Warnings warnings;
  const Roles roles = RolesOf(options);
  Find(options).check(options, warnings);
  for (const ModelRoles& model : {roles.model, roles.other}) {
    TransformOf(OptionsOf(options), roles.temperature_option, model);
  }
  return warnings;
}

CheckedLoss MakeLoss(const v1::Loss& options, const TensorMap& tensors, Backend& backend,
                     const Await& await) {
  Warnings warnings = CheckOptions(options);
  RefuseMisplacedHeads(tensors, HeadInputs(options));
  Inputs inputs(OptionsOf(options), RolesOf(options), tensors, backend, warnings, await);
  std::unique_ptr<Loss> loss = Find(options).make(options, inputs);
  inputs.RefuseUnknown();
  CheckPacking(loss->task(), tensors);
  return {std::move(loss), std::move(warnings), inputs.skipped()};
}

}  // namespace lossd
