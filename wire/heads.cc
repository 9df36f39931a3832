#include "wire/heads.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "kernels/arrays.h"

namespace lossd {
namespace {

constexpr size_t kLongestName = 128;

std::string TextOf(const Digest& digest) {
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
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

std::string NamedHeadId(Backend& backend, const Tensor& weight, const NamedHead& named) {
  const std::string parts = fmt::format("{} {} {} {}", ContentId(backend, weight),
                                        named.bias ? ContentId(backend, *named.bias) : "",
                                        named.logit_scale, named.softcap);
  return TextOf(OpenBackend({})->Hash(parts.data(), std::ssize(parts), 0));
}

}  // namespace lossd
