// Which of a checkpoint's tensors make up its head.
#pragma once

#include <optional>
#include <string>

#include "server/store/checkpoint/config.h"
#include "server/store/checkpoint/files.h"
#include "server/store/checkpoint/spec.h"

namespace lossd::checkpoint {

// The stored head, or else the embedding if the model ties them. Refuses none and several.
std::string FindWeight(const Files& files, const ModelConfig& config);

struct HeadExtras {
  std::optional<std::string> bias;
  // Whether the checkpoint's head also has a dense layer or a norm, which the caller must apply.
  bool has_transform = false;
};

// What comes with the [V, H] tensor `weight`. Refuses any other tensor that looks as if it changes
// the logits.
HeadExtras FindExtras(const Files& files, const std::string& weight, const ModelConfig& config,
                      const HeadSpec& spec);

}  // namespace lossd::checkpoint
