// What a Hugging Face config.json says about the head.
#pragma once

#include <optional>
#include <string>

namespace lossd::checkpoint {

struct ModelConfig {
  std::optional<bool> tied;  // unset if neither the file nor its kind of model says
  std::optional<int64_t> vocab;
  double logit_scale = 1;
  double softcap = 0;  // 0: none
};

// Refuses malformed JSON, and settings that contradict each other or cannot be reproduced.
ModelConfig ParseConfig(const std::string& text);

}  // namespace lossd::checkpoint
