#include "engine/group/shards.h"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "engine/group/agreement.h"
#include "engine/losses/registry.h"
#include "kernels/fused.h"

namespace lossd {
namespace {

constexpr std::string_view kSameRowsAdvice =
    "under FSDP or DDP each rank has its own data, so pass the whole weight and no vocab_group";

// What a rank tells the others. The arrays are by head.
struct Offer {
  uint64_t digest = 0;
  std::array<int64_t, 2> rows = {};
  std::array<int64_t, 2> fused = {};
};

const Tensor& RequireShard(const TensorMap& inputs, const ModelRoles& names, Device device) {
  const Tensor& weight = inputs.at(names.weight);
  if (weight.head || weight.slice) {
    Refuse("{}: got a server's head, want this rank's rows for vocab_group", names.weight);
  }
  if (weight.shape.size() != 2 || !IsCompute(weight.dtype) || weight.device != device) {
    Refuse("{}: got {} {} on {}, want this rank's [rows, H] in float32, float16 or bfloat16 on {}",
           names.weight, NameOf(weight.dtype), Describe(weight.shape), weight.device.name(),
           device.name());
  }
  const auto require_rows = [&](const std::string& name, size_t dimensions) {
    if (!inputs.contains(name)) return;
    const Tensor& part = inputs.at(name);
    if (part.shape.size() == dimensions && part.shape[0] == weight.shape[0] &&
        IsCompute(part.dtype) && part.device == device) {
      return;
    }
    Refuse("{}: got {} {} on {}, want this rank's [{}{}] in float32, float16 or bfloat16 on {}",
           name, NameOf(part.dtype), Describe(part.shape), part.device.name(), weight.shape[0],
           dimensions == 2 ? ", r" : "", device.name());
  };
  require_rows(names.bias, 1);
  require_rows(names.adapter(), 2);
  return weight;
}

// It depends on the GPU and on the alignment of addresses, which may differ between ranks.
bool FusedKernelsAccept(const TensorMap& inputs, const ModelRoles& names, Backend& backend) {
  if (backend.fused() == nullptr || !inputs.contains(names.hidden)) return false;
  const Matrix hidden = MatrixOf(inputs.at(names.hidden));
  const Matrix weight = MatrixOf(inputs.at(names.weight));
  return backend.fused()->Accepts(hidden, {backend, weight, hidden.dtype, weight.rows});
}

Facts FactsOf(const Request& request, const std::vector<ShardedHead>& heads, Backend& backend) {
  Facts facts;
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.PrintToString(request.loss, &facts["options"]);
  facts["device"] = backend.device().is_cpu() ? "the CPU" : "a GPU";
  facts["execution.plan"] = v1::Execution::Plan_Name(request.execution.plan());
  facts["execution.kernels"] = v1::Execution::Kernels_Name(request.execution.kernels());
  // Each rank draws from its own columns, so the seeds may differ.
  facts["backward_mode"] =
      request.sampling ? fmt::format("sampled below {}", request.sampling->threshold()) : "exact";
  if (request.fp8)
    facts["backward_mode"] = request.sampling ? facts["backward_mode"] + " or fp8" : "fp8";
  for (const ShardedHead& head : heads) {
    const Tensor& weight = request.inputs.at(head.names.weight);
    facts[head.names.weight] = fmt::format("{} rows of {}", NameOf(weight.dtype), weight.cols());
    if (request.inputs.contains(head.names.bias)) facts[head.names.bias] = "a tensor";
    if (const auto adapter = request.inputs.find(head.names.adapter());
        adapter != request.inputs.end()) {
      facts[adapter->first] = fmt::format("rows of {}", adapter->second.cols());
    }
  }
  for (const auto& [name, tensor] : request.inputs) {
    if (!facts.contains(name)) facts[name] = Fingerprint(backend, tensor);
  }
  for (const auto& [name, dtype] : request.gradients) facts[name] += " that requires a gradient";
  return facts;
}

// Two models are compared column by column. Only the last owner can hold a teacher's extra rows.
void RequireAligned(const Shards& shards, const std::vector<Offer>& offers) {
  for (int rank = 0; rank < std::ssize(offers); ++rank) {
    const auto [rows, other_rows] = offers[rank].rows;
    if (other_rows == rows || (other_rows > rows && rank == shards.owners.back())) continue;
    Refuse(
        "{}.shape[0]: got {} on rank {}, want {} as in {}; vocab_group needs both heads cut at the "
        "same tokens",
        shards.heads[1].names.weight, other_rows, rank, rows, shards.heads[0].names.weight);
  }
}

}  // namespace

Shards AgreeOnShards(const Request& request, Backend& backend, VocabGroup& group,
                     GroupVotes& votes) {
  const Roles roles = RolesOf(request.loss);
  if (roles.model.weight.empty()) {
    Refuse("vocab_group: got one for the loss '{}', want a loss with a head", NameOf(request.loss));
  }
  if (!request.inputs.contains(roles.model.weight)) {
    Refuse("{}: got nothing, want this rank's rows", roles.model.weight);
  }
  Shards shards;
  Offer own;
  for (const ModelRoles& names : {roles.model, roles.other}) {
    if (!request.inputs.contains(names.weight)) continue;
    own.rows[shards.heads.size()] = RequireShard(request.inputs, names, backend.device()).rows();
    own.fused[shards.heads.size()] = FusedKernelsAccept(request.inputs, names, backend) ? 1 : 0;
    shards.heads.push_back({names, {}, 0});
  }
  const Facts facts = FactsOf(request, shards.heads, backend);
  shards.digest = own.digest = DigestOf(facts);

  std::vector<Offer> offers;
  for (const std::string& bytes :
       votes.AllGather("forward", {reinterpret_cast<const char*>(&own), sizeof own})) {
    bytes.copy(reinterpret_cast<char*>(&offers.emplace_back()), sizeof own);
  }
  for (int rank = 0; rank < std::ssize(offers); ++rank) {
    const Offer& offer = offers[rank];
    if (offer.digest != own.digest) RefuseDifference(votes, facts, kSameRowsAdvice);
    if (offer.rows[0] > 0) shards.owners.push_back(rank);
    if (offer.rows[0] > offers[shards.widest].rows[0]) shards.widest = rank;
    shards.mixed_kernels |= offer.fused != own.fused;
    for (size_t i = 0; i < shards.heads.size(); ++i) {
      ShardedHead& head = shards.heads[i];
      if (rank == group.rank()) head.slice = {head.vocab, offer.rows[i]};
      head.vocab += offer.rows[i];
    }
  }
  if (shards.owners.empty()) {
    Refuse("{}: got no rows on any rank of vocab_group, want some", roles.model.weight);
  }
  if (shards.heads.size() > 1) RequireAligned(shards, offers);
  return shards;
}

}  // namespace lossd
