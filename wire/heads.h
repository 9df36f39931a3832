// What a client and a server must agree on about a head: which tensors can be one, and its id.
#pragma once

#include <string>

#include "kernels/backend.h"
#include "lossd/tensor.h"

namespace lossd {

// 32 hexadecimal digits that depend on the type, the shape and every byte, but not on the device.
// The tensor is on the backend's device.
std::string ContentId(Backend& backend, const Tensor& tensor);

// Likewise, of a weight with its bias, scale and softcap. The name is no part of it.
std::string NamedHeadId(Backend& backend, const Tensor& weight, const NamedHead& named);

// Whether it is a whole [V, H] matrix of a compute type.
bool IsWeight(const Tensor& tensor);
// These two refuse what cannot be a head. They read only types and shapes.
void CheckWeight(const Tensor& weight);
void CheckNamedHead(const Tensor& weight, const NamedHead& named);

}  // namespace lossd
