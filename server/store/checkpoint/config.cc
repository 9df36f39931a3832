#include "server/store/checkpoint/config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace lossd::checkpoint {
namespace {

using nlohmann::json;

// A vision-language model keeps its language model's settings in `text_config`.
class Settings {
 public:
  explicit Settings(const json& root)
      : root_(root),
        text_(root.contains("text_config") && root["text_config"].is_object() ? root["text_config"]
                                                                              : root),
        kind_(Get<std::string>("model_type").value_or("")) {}

  const std::string& kind() const { return kind_; }
  bool Is(std::initializer_list<const char*> prefixes) const {
    return std::any_of(prefixes.begin(), prefixes.end(),
                       [this](const char* prefix) { return kind_.starts_with(prefix); });
  }
  bool Mentions(const char* key) const { return text_.contains(key) || root_.contains(key); }

  template <class T>
  std::optional<T> Get(const char* key, bool outer_first = false) const {
    for (const json* level : {outer_first ? &root_ : &text_, &text_, &root_}) {
      if (!level->contains(key) || level->at(key).is_null()) continue;
      const json& value = level->at(key);
      const bool fits = std::is_same_v<T, bool>          ? value.is_boolean()
                        : std::is_same_v<T, std::string> ? value.is_string()
                        : std::is_same_v<T, int64_t>     ? value.is_number_integer()
                                                         : value.is_number();
      if (!fits) Refuse("{}: got a {}, which is the wrong type", key, value.type_name());
      return value.get<T>();
    }
    return std::nullopt;
  }

  std::optional<double> Positive(const char* key) const {
    const auto value = Get<double>(key);
    if (value && !(*value > 0)) Refuse("{}: got {}, want a number above 0", key, *value);
    return value;
  }

 private:
  const json& root_;
  const json& text_;
  std::string kind_;
};

// The keys and their defaults are those of transformers' models.
double ScaleOf(const Settings& settings) {
  const bool by_default = settings.Is({"cohere2"}) || settings.kind() == "cohere";
  double scale = by_default && !settings.Mentions("logit_scale") ? 0.0625 : 1;
  const auto apply = [&](const char* key, bool known, bool divides) {
    const double value = settings.Positive(key).value_or(1);
    if (value != 1 && !known) {
      Refuse(
          "{}: got {}, whose meaning for model_type '{}' is unknown; use put_head, which takes "
          "a logit_scale",
          key, value, settings.kind());
    }
    scale = divides ? scale / value : scale * value;
  };
  apply("logit_scale", !settings.Is({"mpt"}), false);
  apply("lm_head_multiplier", true, false);
  apply("output_multiplier", settings.Is({"muse"}), false);
  if (settings.Is({"minicpm"}) && settings.Mentions("dim_model_base")) {
    apply("dim_model_base", true, false);
    apply("hidden_size", true, true);
  } else {
    const bool multiplies = settings.Is({"hyperclovax"});
    apply("logits_scaling", multiplies || settings.Is({"granite"}) || settings.kind().empty(),
          !multiplies);
  }
  return scale;
}

double SoftcapOf(const Settings& settings) {
  std::optional<double> cap;
  bool mentioned = false;
  for (const char* key : {"final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"}) {
    const auto value = settings.Positive(key);
    if (value && cap && value != cap)
      Refuse("{}: got {}, and another softcap of {}", key, *value, *cap);
    if (value) cap = value;
    mentioned |= settings.Mentions(key);
  }
  const bool by_default = settings.Is({"gemma2", "gemma3n", "vaultgemma", "recurrent_gemma"});
  return cap.value_or(by_default && !mentioned ? 30 : 0);
}

std::optional<bool> Tied(const Settings& settings) {
  if (const auto said = settings.Get<bool>("tie_word_embeddings", true)) return said;
  const bool by_default = settings.Is({"gemma", "vaultgemma", "recurrent_gemma", "cohere", "gpt2",
                                       "gpt_bigcode", "starcoder2", "bloom", "smollm3"});
  return by_default ? std::optional(true) : std::nullopt;
}

}  // namespace

ModelConfig ParseConfig(const std::string& text) {
  // Python writes Infinity and NaN, which JSON lacks, in settings that do not concern the head.
  std::string strict = text;
  for (const std::string word : {"-Infinity", "Infinity", "NaN"}) {
    for (size_t at = 0; (at = strict.find(word, at)) != std::string::npos;) {
      strict.replace(at, word.size(), "null" + std::string(word.size() - 3, ' '));
    }
  }
  try {
    const json root = json::parse(strict);
    if (!root.is_object()) Refuse("is no JSON object");
    const Settings settings(root);
    return {Tied(settings), settings.Get<int64_t>("vocab_size"), ScaleOf(settings),
            SoftcapOf(settings)};
  } catch (const json::exception& error) {
    Refuse("is malformed: {}", error.what());
  }
}

}  // namespace lossd::checkpoint
