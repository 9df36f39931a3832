// The verified model types: those whose heads tests/python/test_model_types.py has compared with
// the logits of Transformers' own models.
#pragma once

#include <optional>
#include <string>

namespace lossd::checkpoint {

struct VerifiedType {
  // Whether the head is the embedding when config.json has no tie_word_embeddings.
  bool tied_by_default = false;
  // Whether the model has further layers between its last hidden state and the head, as BERT has a
  // dense layer and a norm.
  bool has_head_transform = false;
};

std::optional<VerifiedType> FindVerifiedType(const std::string& model_type);

}  // namespace lossd::checkpoint
