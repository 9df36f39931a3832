#include "engine/lookup.h"

#include "base/fail.h"

namespace lossd {

const Tensor& Needed(const TensorMap& inputs, const std::string& name) {
  const auto found = inputs.find(name);
  if (found == inputs.end()) {
    Refuse("{}: was changed or freed after Forward, and Backward needs it", name);
  }
  return found->second;
}

const Tensor& OnBackend(const TensorMap& inputs, const std::string& name, const Backend& backend) {
  const Tensor& tensor = Needed(inputs, name);
  if (tensor.device != backend.device()) {
    Refuse("{}: got a tensor on {}, want {}", name, tensor.device.name(), backend.device().name());
  }
  return tensor;
}

}  // namespace lossd
