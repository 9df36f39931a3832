// Finds a call's inputs by name.
#pragma once

#include "kernels/backend.h"
#include "lossd/tensor.h"

namespace lossd {

// Refuses an input that Forward had and Backward lacks.
const Tensor& Needed(const TensorMap& inputs, const std::string& name);

// As Needed, for a tensor that kernels read: it must also be on their device.
const Tensor& OnBackend(const TensorMap& inputs, const std::string& name, const Backend& backend);

}  // namespace lossd
