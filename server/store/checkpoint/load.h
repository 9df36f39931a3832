// Reads the head, and nothing else, from a checkpoint.
#pragma once

#include <functional>

#include "kernels/spread.h"

namespace lossd::checkpoint {

struct Loaded {
  Tensor weight;
  NamedHead head;
  std::string source;  // the name of the weight's tensor
};

// `spec` is NAME=PATH or NAME=PATH#TENSOR. PATH is a safetensors file, its index, a checkpoint
// folder, or a model's folder or snapshot in a hub cache. `progress` is told the tensor's name, and
// how many of how many bytes have been read.
using Progress = std::function<void(const std::string& tensor, int64_t done, int64_t bytes)>;
Loaded Load(const std::string& spec, Backend& backend, const Progress& progress,
            const PlaceHead& place = nullptr);

}  // namespace lossd::checkpoint
