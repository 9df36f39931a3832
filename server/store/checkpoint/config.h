// What a Hugging Face config.json says about the head.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/store/checkpoint/spec.h"

namespace lossd::checkpoint {

struct ModelConfig {
  std::string model_type;  // empty if the file names none
  bool verified = false;   // this field and the next are explained in model_types.h
  bool has_head_transform = false;
  std::optional<bool> tied;           // unset if neither the file nor its model type says
  std::vector<int64_t> vocab_sizes;   // the head has one of these as its row count; empty: any
  std::optional<int64_t> used_vocab;  // the model drops the logits from this one on
  double logit_scale = 1;
  double softcap = 0;  // 0: none
};

// Refuses malformed JSON, models whose logits no head reproduces, and any setting that looks as if
// it changes the logits but is neither applied nor replaced by one of `overrides`.
ModelConfig ParseConfig(const std::string& text, const Overrides& overrides);

}  // namespace lossd::checkpoint
