// Reads the head, and nothing else, from a checkpoint.
#pragma once

#include <string>
#include <vector>

#include "kernels/spread.h"
#include "server/store/checkpoint/files.h"

namespace lossd::checkpoint {

struct Loaded {
  Tensor weight;
  NamedHead head;
  std::string source = {};                 // the name of the weight's tensor
  std::vector<std::string> warnings = {};  // for the operator; may quote the checkpoint's text
};

// `text` is as in spec.h. The head gives the model's own logits, or comes with a warning that this
// is unverified; a checkpoint that is known or suspected to need more than a head holds is refused
// before any tensor is read. `place` allocates the weight, by default on `backend`.
Loaded Load(const std::string& text, Backend& backend, const Progress& progress,
            const PlaceHead& place = nullptr);

}  // namespace lossd::checkpoint
