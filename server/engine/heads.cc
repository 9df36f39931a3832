#include "server/engine/heads.h"

#include <algorithm>
#include <cmath>

#include "kernels/arrays.h"
#include "kernels/fail.h"

namespace lossd {
namespace {

constexpr size_t kLongestName = 128;

std::string TextOf(const Digest& digest) {
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
}

[[noreturn]] void NoSuchHead(const std::string& name) {
  Fail(Code::kNotFound,
       "named_head: got '{}', want one that the server holds; it may have been dropped, or lost in "
       "a restart",
       name);
}

}  // namespace

std::string ContentId(Backend& backend, const Tensor& tensor) {
  Digest digest = HashOf(backend, tensor);
  int64_t index = CeilDiv(tensor.bytes(), 8);
  digest.Add(static_cast<uint64_t>(tensor.dtype), index++);
  for (const int64_t size : tensor.shape) digest.Add(size, index++);
  return TextOf(digest);
}

bool IsWeight(const Tensor& tensor) {
  return tensor.shape.size() == 2 && tensor.bytes() > 0 && IsCompute(tensor.dtype) &&
         !tensor.packed_rows;
}

void CheckWeight(const Tensor& weight) {
  if (!IsWeight(weight)) {
    Refuse("weight: got {} {}, want a whole [V, H] matrix of float32, float16 or bfloat16",
           NameOf(weight.dtype), Describe(weight.shape));
  }
}

void CheckNamedHead(const Tensor& weight, const NamedHead& named) {
  const auto allowed = [](unsigned char c) {
    return (c < 128 && std::isalnum(c) != 0) || c == '.' || c == '_' || c == '-' || c == '/';
  };
  const std::string& name = named.name;
  if (name.empty() || name.size() > kLongestName ||
      !std::all_of(name.begin(), name.end(), allowed)) {
    Refuse("name: got '{}', want 1 to {} letters, digits and ._-/", name, kLongestName);
  }
  CheckWeight(weight);
  const std::optional<Tensor>& bias = named.bias;
  if (bias &&
      (bias->shape != Shape{weight.shape[0]} || !IsCompute(bias->dtype) || bias->packed_rows)) {
    Refuse("bias: got {} {}, want [{}] of float32, float16 or bfloat16", NameOf(bias->dtype),
           Describe(bias->shape), weight.shape[0]);
  }
  if (!std::isfinite(named.logit_scale)) {
    Refuse("logit_scale: got {}, want a finite number", named.logit_scale);
  }
  if (!std::isfinite(named.softcap) || named.softcap < 0) {
    Refuse("softcap: got {}, want a finite number above 0", named.softcap);
  }
}

Head MakeNamedHead(Tensor weight, NamedHead named, Backend& backend) {
  CheckNamedHead(weight, named);
  const std::string parts = fmt::format("{} {} {} {}", ContentId(backend, weight),
                                        named.bias ? ContentId(backend, *named.bias) : "",
                                        named.logit_scale, named.softcap);
  named.id = TextOf(OpenBackend({})->Hash(parts.data(), std::ssize(parts), 0));
  Head head{.id = named.id, .weight = std::move(weight)};
  head.weight.head = std::make_shared<NamedHead>(std::move(named));
  return head;
}

void NamedHeads::RefuseReadOnly(const std::string& name) const {
  if (!heads_.contains({kEveryone, name})) return;
  Fail(Code::kPermissionDenied, "name: got '{}', which was loaded at start-up and is read-only",
       name);
}

void NamedHeads::CheckRoom(Tenant tenant, const std::string& name) const {
  const std::lock_guard lock(mutex_);
  RefuseReadOnly(name);
  const auto own = std::count_if(heads_.begin(), heads_.end(),
                                 [&](const auto& entry) { return entry.first.first == tenant; });
  if (tenant != kEveryone && own >= most_ && !heads_.contains({tenant, name})) {
    Fail(Code::kResourceExhausted, "--max-heads: the limit of {} named heads is reached", most_);
  }
}

HeadPtr NamedHeads::Put(Tenant tenant, Head head) {
  const std::lock_guard lock(mutex_);
  CheckRoom(tenant, head.weight.head->name);
  HeadPtr& slot = heads_[{tenant, head.weight.head->name}];
  head.version = slot ? slot->version + 1 : 1;
  return slot = std::make_shared<Head>(std::move(head));
}

HeadPtr NamedHeads::Find(Tenant tenant, const std::string& name) const {
  const std::lock_guard lock(mutex_);
  for (const Tenant owner : {tenant, kEveryone}) {
    if (const auto found = heads_.find({owner, name}); found != heads_.end()) return found->second;
  }
  NoSuchHead(name);
}

void NamedHeads::Drop(Tenant tenant, const std::string& name) {
  const std::lock_guard lock(mutex_);
  RefuseReadOnly(name);
  if (heads_.erase({tenant, name}) == 0) NoSuchHead(name);
}

std::vector<HeadPtr> NamedHeads::List(Tenant tenant) const {
  const std::lock_guard lock(mutex_);
  std::vector<HeadPtr> heads;
  for (const auto& [key, head] : heads_) {
    if (tenant == kEveryone || key.first == tenant || key.first == kEveryone) heads.push_back(head);
  }
  return heads;
}

}  // namespace lossd
