#include "server/rpc/handlers/admit.h"

#include "engine/losses/registry.h"
#include "engine/losses/roles.h"
#include "engine/planner/execution.h"

namespace lossd {
namespace {

HeadPtr FindStoredHead(ServerCall& call, const std::string& name, const v1::Tensor& tensor,
                       const Lease* lease) {
  HeadPtr head = tensor.has_named_head()
                     ? call.server.named_heads.Find(call.tenant, tensor.named_head())
                     : call.server.cache.Use(call.tenant, tensor.head(), lease);
  if (!head) Fail(Code::kNotFound, "{}.head: got '{}', want a stored head", name, tensor.head());
  if (tensor.has_head() && head->id != tensor.head()) {
    Fail(Code::kFailedPrecondition, "{}: head '{}' has been replaced since this step's Forward",
         name, tensor.named_head());
  }
  return head;
}

// Charges for `bytes` of inputs, and for the cached weights that the step pins. Named heads were
// charged for when they were put.
void ChargeForStep(ServerCall& call, const Lease* lease, OpenStep& open, int64_t bytes) {
  Admission& admission = call.server.admission;
  std::set<HeadPtr> cached(open.heads.begin(), open.heads.end());
  std::erase_if(cached, [](const HeadPtr& head) { return head->weight.head != nullptr; });
  int64_t cached_bytes = 0;
  for (const HeadPtr& head : cached) cached_bytes += head->weight.bytes();
  open.charged_bytes = bytes;
  call.server.deadlocks.Guard(lease, {bytes, cached}, [&] {
    open.charges = {admission.Bytes(call.tenant, bytes, cached_bytes)};
    for (const HeadPtr& head : cached) open.charges.push_back(admission.Pinned(call.tenant, *head));
  });
}

}  // namespace

std::shared_ptr<OpenStep> AdmitStep(ServerCall& call, const v1::Call& message, const Lease* lease,
                                    wire::Announced& announced) {
  call.record.loss = NameOf(message.loss());
  call.record.run = message.run();
  auto open = std::make_shared<OpenStep>();
  open->run = message.run();
  open->repeat = message.repeat();
  if (message.has_rank()) open->rank = message.rank();
  Request& request = open->request;
  request = {.loss = message.loss(), .inputs = {}, .execution = message.execution()};
  if (message.has_sampling()) request.sampling = message.sampling();
  if (message.has_fp8()) request.fp8 = message.fp8();
  request.scores_only = message.scores_only() || message.has_shard();
  std::map<std::string, Tensor> to_convert;  // named heads that are wanted in another type
  for (const auto& [name, tensor] : message.inputs()) {
    const bool has_bytes = tensor.has_data() || tensor.values_size() > 0 || tensor.streamed();
    if (has_bytes || (!tensor.has_head() && !tensor.has_named_head())) {
      announced[name] = &tensor;
      request.inputs[name] = wire::LayoutOf(name, tensor);
      continue;
    }
    const HeadPtr head = FindStoredHead(call, name, tensor, lease);
    open->heads.push_back(head);
    Tensor& input = request.inputs[name] = head->weight;
    const auto dtype = static_cast<DType>(tensor.dtype());
    if (!tensor.has_named_head() || !tensor.has_dtype() || dtype == input.dtype) continue;
    to_convert[name] = input;
    input.dtype = dtype;
    CheckWeight(input);
  }
  for (const auto& [name, gradient] : message.gradients()) {
    const bool own = !gradient.has_dtype() && request.inputs.contains(name);
    request.gradients[name] =
        own ? request.inputs[name].dtype : static_cast<DType>(gradient.dtype());
  }

  int64_t bytes = wire::DeclaredBytes(announced);
  for (const auto& [name, weight] : to_convert) bytes += request.inputs[name].bytes();
  // An adapter's rows are tokens of the vocabulary, so the limit on positions is not for them.
  TensorMap limited = request.inputs;
  const Roles roles = RolesOf(request.loss);
  for (const ModelRoles& names : {roles.model, roles.other}) limited.erase(names.adapter());
  call.server.admission.CheckInputs(limited, HeadInputs(request.loss));
  ChargeForStep(call, lease, *open, bytes + LargeOutputBytes(request));
  // A sharded server runs one step at a time, so a second worker would only wait.
  open->express = call.server.group == nullptr &&
                  IsSmall(request, call.server.express.engine().workspace_bytes());
  for (const auto& [name, weight] : to_convert) {
    Tensor& input = request.inputs[name];
    input = SumOf(call.backend(), weight, nullptr, input.dtype);
    input.head = weight.head;
    call.backend().Synchronize();
  }
  return open;
}

}  // namespace lossd
