#include "engine/sequence_group/share.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/losses/roles.h"
#include "engine/losses/scores_only.h"
#include "kernels/arrays.h"
#include "share.pb.h"

namespace lossd {
namespace {

bool Among(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

// Whether an input has done its work once the rows are scored.
bool StaysOnItsRank(const Roles& roles, const std::string& name) {
  const auto of = [&](const ModelRoles& model) {
    return Among(
        {model.hidden, model.weight, model.bias, model.adapter(), Model{model.hidden}.sums()},
        name);
  };
  return of(roles.model) || of(roles.other) || name == kOffsetsInput ||
         Among(roles.sequences.scoring, name);
}

void Store(const std::string& name, const Tensor& tensor, Backend& backend, v1::Tensor& message) {
  // An input that the loss has no use for has not been checked.
  if (!tensor.device.is_cpu() && tensor.device != backend.device()) {
    Refuse("{}: got a tensor on {}, want {}", name, tensor.device.name(), backend.device().name());
  }
  if (tensor.packed_rows) Refuse("{}.packed_rows: got a value, want none", name);
  const Tensor host = OnHost(backend, tensor);
  message.set_dtype(static_cast<v1::DType>(host.dtype));
  message.mutable_shape()->Assign(host.shape.begin(), host.shape.end());
  message.mutable_data()->assign(host.values<char>().begin(), host.values<char>().end());
}

std::vector<int64_t> OffsetsOf(const TensorMap& inputs, const Shape& positions, Backend& backend) {
  const auto given = inputs.find(kOffsetsInput);
  if (given != inputs.end()) return Convert<int64_t>(OnHost(backend, given->second));
  return EvenOffsets(positions[0], positions[1]);
}

}  // namespace

std::string MakeShare(const Request& request, const TensorMap& scores, Backend& backend,
                      const ShareOptions& options) {
  const Roles roles = RolesOf(request.loss);
  sequence_group::Share share;
  *share.mutable_loss() = request.loss;
  share.set_hidden_size(request.inputs.at(roles.model.hidden).cols());
  share.set_wants_gradients(!request.gradients.empty());
  share.set_served(options.served);
  share.mutable_head_ids()->insert(options.head_ids.begin(), options.head_ids.end());
  for (const auto& [name, tensor] : request.inputs) {
    if (tensor.head && !tensor.head->id.empty())
      (*share.mutable_head_ids())[name] = tensor.head->id;
    if (StaysOnItsRank(roles, name)) continue;
    const SequenceRoles& of = roles.sequences;
    if (!Among(of.by_token, name) && !Among(of.by_token_or_sequence, name) &&
        !Among(of.common, name)) {
      Refuse("{}: got a tensor, want none, as a sequence group cannot use it", name);
    }
    Store(name, tensor, backend, (*share.mutable_inputs())[name]);
  }
  for (const auto& [name, tensor] : scores) {
    Store(name, tensor, backend, (*share.mutable_scores())[name]);
  }
  const std::vector<int64_t> offsets =
      OffsetsOf(request.inputs, scores.at(score_names::kLogp).shape, backend);
  share.mutable_offsets()->Assign(offsets.begin(), offsets.end());
  return share.SerializeAsString();
}

std::string MakeFailedShare(const Error& error) {
  sequence_group::Share share;
  share.set_error_code(static_cast<int>(error.code()));
  share.set_error(error.what());
  return share.SerializeAsString();
}

Error OnOtherRank(const Error& error, int64_t rank) {
  return {error.code(), fmt::format("{} (on rank {} of the sequence group)", error.what(), rank)};
}

}  // namespace lossd
