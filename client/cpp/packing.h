// Drops masked rows from hidden states before they are sent, and puts them back in the gradient.
#pragma once

#include "engine/losses/loss.h"
#include "kernels/arrays.h"

namespace lossd {

// Replaces the hidden states in `inputs` by their live rows, and adds what the loss needs to know
// of the others. Does nothing if all are live or the loss has no head.
void PackInputs(const Task& task, const std::vector<int32_t>& live, Backend& backend,
                TensorMap& inputs);

// The tensor itself if it has only those rows.
Tensor Packed(const Tensor& hidden, const std::vector<int32_t>& live, Backend& backend);

// Masked rows get zeros.
Tensor Unpacked(const Tensor& packed, const std::vector<int32_t>& live, Backend& backend);

}  // namespace lossd
