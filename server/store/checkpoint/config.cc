#include "server/store/checkpoint/config.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "server/store/checkpoint/glob.h"
#include "server/store/checkpoint/model_types.h"

namespace lossd::checkpoint {
namespace {

using nlohmann::json;

// The settings of the whole model and, nested in them, those of its language model. Remembers which
// keys were read, so that the others can be checked for any that would change the logits.
class Settings {
 public:
  explicit Settings(const json& root) : levels_{&root} {
    for (const char* key :
         {"thinker_config", "text_config", "llm_config", "language_config", "decoder"}) {
      const json& outer = *levels_.front();
      if (outer.contains(key) && outer[key].is_object())
        levels_.insert(levels_.begin(), &outer[key]);
    }
  }

  // The innermost value that is not null.
  template <class T>
  std::optional<T> Get(const char* key) {
    read_.insert(key);
    for (const json* level : levels_) {
      if (const auto value = ValueIn<T>(*level, key)) return value;
    }
    return std::nullopt;
  }

  // The whole model's value, or failing that the language model's.
  template <class T>
  std::optional<T> GetOuter(const char* key) {
    const auto outer = ValueIn<T>(*levels_.back(), key);
    return outer ? outer : Get<T>(key);
  }

  // `fallback` is Transformers' default, which stands for an absent key but not for a null one.
  std::optional<double> Positive(const char* key, std::optional<double> fallback = std::nullopt) {
    const auto value = Get<double>(key);
    if (value && !(*value > 0)) Refuse("{}: got {}, want a number above 0", key, *value);
    return Has(key) ? value : fallback;
  }

  bool Has(const char* key) const {
    return std::any_of(levels_.begin(), levels_.end(),
                       [&](const json* level) { return level->contains(key); });
  }

  // Marks a key as read, where the model is known to keep it away from the logits.
  void Ignore(const char* key) { read_.insert(key); }

  template <class Visit>
  void ForEachUnread(Visit visit) const {
    for (const json* level : levels_) {
      for (const auto& item : level->items()) {
        if (!read_.contains(item.key())) visit(item.key(), item.value());
      }
    }
  }

 private:
  template <class T>
  static std::optional<T> ValueIn(const json& level, const char* key) {
    if (!level.contains(key) || level[key].is_null()) return std::nullopt;
    const json& value = level[key];
    const bool fits = std::is_same_v<T, bool>          ? value.is_boolean()
                      : std::is_same_v<T, std::string> ? value.is_string()
                      : std::is_same_v<T, int64_t>     ? value.is_number_integer()
                                                       : value.is_number();
    if (!fits) Refuse("{}: got a {}, which is the wrong type", key, value.type_name());
    return value.get<T>();
  }

  std::vector<const json*> levels_;  // innermost first
  std::set<std::string> read_;
};

// Whose code turns hidden states into logits. Most multimodal models have a head of their own, and
// skip what their language model would do to the logits. So the language model's type counts only
// for the few that are known to defer to it, and for unverified ones.
class ModelType {
 public:
  explicit ModelType(Settings& settings)
      : name_(settings.GetOuter<std::string>("model_type").value_or("")),
        text_name_(settings.Get<std::string>("model_type").value_or("")) {
    const bool defers = MatchesAny(
        name_, {"blip-2", "instructblip*", "*encoder-decoder", "nemotron_h_omni", "paligemma"});
    tied_by_default_ = TiesByDefault(name_) || TiesByDefault(text_name_);
    verified_ = FindVerifiedType(name_);
    if (verified_ && !defers) text_name_ = name_;
    if (verified_) verified_ = FindVerifiedType(text_name_);
  }

  const std::string& name() const { return name_; }
  bool verified() const { return verified_.has_value(); }
  bool tied_by_default() const { return tied_by_default_; }
  bool has_head_transform() const { return verified_ && verified_->has_head_transform; }
  bool Is(const Globs& globs) const {
    return MatchesAny(name_, globs) || MatchesAny(text_name_, globs);
  }

 private:
  static bool TiesByDefault(const std::string& name) {
    const auto known = FindVerifiedType(name);
    return known ? known->tied_by_default
                 : MatchesAny(name, {"gemma*", "cohere*", "gpt2*", "bloom*"});
  }

  std::string name_;
  std::string text_name_;
  bool tied_by_default_;
  std::optional<VerifiedType> verified_;
};

// The next three functions follow Transformers' modeling files, with their keys and defaults. An
// unverified type also gets the keys that mean the same in every model that uses them.

double LogitScaleOf(const ModelType& type, Settings& settings) {
  const auto factor = [&](const char* key, double fallback = 1) {
    return settings.Positive(key, fallback).value_or(1);
  };
  double scale = 1;
  if (type.Is({"afmoe"})) settings.Ignore("mup_enabled");  // scales the embedding alone

  if (type.Is({"cohere2_vision"})) {
    settings.Ignore("logit_scale");
  } else if (type.Is({"cohere", "cohere2*", "aya_vision"})) {
    scale = factor("logit_scale", 0.0625);
  } else if (type.Is({"cohere_compass*"}) || (!type.verified() && !type.Is({"mpt*"}))) {
    scale = factor("logit_scale");
  }
  if (type.Is({"falcon_h1"}) || !type.verified()) scale *= factor("lm_head_multiplier");

  if (type.Is({"hyperclovax*"})) return scale * factor("logits_scaling");
  if (type.Is({"granite_docling*"})) return scale / factor("logits_scaling", 4);
  if (type.Is({"granite*", "llava_next", ""})) return scale / factor("logits_scaling");
  if (type.Is({"muse_glimmer*"})) return scale * factor("output_multiplier", 1 / std::sqrt(26));
  if (type.Is({"muse_spark*"})) return scale * factor("output_multiplier", 1 / std::sqrt(32));
  if (type.Is({"muse*"})) return scale * factor("output_multiplier");
  if (type.Is({"inkling_text", "inkling_mm_model"})) {
    return scale / factor("logits_mup_width_multiplier", 24);
  }
  if (type.Is({"minicpm3"}) ||
      (type.Is({"minicpm*"}) && !type.verified() && settings.Has("dim_model_base"))) {
    settings.Ignore("logits_scaling");   // the inverse of the same ratio
    settings.Ignore("mup_denominator");  // scales the residual branches
    return scale * factor("dim_model_base", 256) / factor("hidden_size", 2560);
  }
  if (type.Is({"t5", "umt5", "longt5", "pop2piano", "switch_transformers", "udop"})) {
    // The original T5 scales its hidden states and v1.1 does not. Older files tell them apart only
    // by whether the head is tied.
    const bool tied = settings.Get<bool>("tie_word_embeddings").value_or(true);
    const bool scaled = settings.Get<bool>("scale_decoder_outputs").value_or(tied);
    if (scaled || type.Is({"udop"})) return scale / std::sqrt(factor("d_model", 512));
  }
  return scale;
}

double SoftcapOf(const ModelType& type, Settings& settings) {
  std::optional<double> cap;
  const auto read = [&](const char* key, std::optional<double> fallback = std::nullopt) {
    const auto value = settings.Positive(key, fallback);
    if (value && cap && value != cap) {
      Refuse("{}: got {}, and another softcap of {}", key, *value, *cap);
    }
    if (value) cap = value;
  };
  const char* const usual = "final_logit_softcapping";
  if (type.Is({"beam", "diffusion_gemma*", "gemma2", "gemma3n*", "inkling2*", "mistral_large4*",
               "t5gemma", "vaultgemma"})) {
    read(usual, 30);
  } else if (type.Is({"muse_glimmer*", "muse_spark*"})) {
    read(usual, 20);
  } else if (type.Is({"nanochat"})) {
    read(usual, 15);
  } else if (type.Is({"gemma3_text", "gemma4*", "paligemma", "t5gemma2"}) &&
             !type.Is({"*_assistant"})) {
    read(usual);
  } else if (type.Is({"recurrent_gemma"})) {
    read("logits_soft_cap", 30);
  } else if (type.Is({"xlstm"})) {
    read("output_logit_soft_cap", 30);
  } else if (!type.verified() && !type.Is({"*_assistant"})) {
    for (const char* key : {usual, "logits_soft_cap", "output_logit_soft_cap"}) read(key);
  }
  return cap.value_or(0);
}

std::optional<int64_t> UsedVocabOf(const ModelType& type, Settings& settings) {
  if (!type.Is({"inkling*"})) return std::nullopt;
  const char* const key = "unpadded_vocab_size";
  if (type.Is({"inkling2*"}) && !settings.Has(key)) return 200058;
  const auto size = settings.Get<int64_t>(key);
  if (size && *size <= 0) Refuse("{}: got {}, want a number above 0", key, *size);
  return size;
}

// For the models that change their logits in a way that no setting's name reveals.
void RefuseUnsupported(const ModelType& type, Settings& settings) {
  const auto refuse_if = [&](bool condition, const char* reason) {
    if (!condition) return;
    Refuse("model_type: got '{}', which {}; a named head cannot reproduce that", type.name(),
           reason);
  };
  refuse_if(type.Is({"chameleon"}), "masks the logits of its image tokens");
  refuse_if(type.Is({"mobilebert"}), "joins two tensors into its head");
  // Only its vocabulary tells Baichuan 2 from Baichuan 1.
  refuse_if(type.Is({"baichuan"}) && settings.Get<int64_t>("vocab_size") == 125696,
            "normalises the rows of its head");
}

// Judges a setting that nothing has read by its name. Refuses it if it looks as if it changes the
// logits, unless its value is neutral or an override takes its place.
void RefuseIfSuspect(const std::string& key, const json& value, const ModelConfig& config,
                     const Overrides& overrides) {
  // The harmless ones concern inner layers, training, precision, or what `forward` returns.
  // clang-format off
  static const Globs harmless = {
      "*attn*", "*attention*", "*qk_*", "*router*", "*moe_*", "*gate_*", "*mlp_*", "*loss*",
      "*_init*", "*fp32*", "*float32*", "*dtype*", "*chunk*", "fuse*", "*_to_keep", "*_per_cell",
      "output_logits", "return_*", "*processor*"};
  static const Globs softcaps = {"*softcap*", "*soft_cap*", "*logit*_cap*"};
  static const Globs vocab_sizes = {"*unpadded*", "*output_vocab*", "*logit*vocab*"};
  static const Globs scales = {
      "*logit*", "mup", "mup_*", "*_mup", "*_mup_*", "*lm_head*scal*", "*lm_head*mult*",
      "*unembed*scal*", "*output_mult*", "*output_scal*", "*output_temp*", "*width_mult*",
      "scale_width", "scale_*output*", "dim_model_base", "head_divisor"};
  static const Globs others = {"*norm*_head", "*lm_head*norm*", "use_ordered_embeddings"};
  // clang-format on
  if (value.is_null() || value == false || MatchesAny(key, harmless)) return;

  const char* remedy = nullptr;
  if (MatchesAny(key, softcaps)) {
    if (overrides.softcap || value == 0) return;
    remedy = "state the softcap with NAME=PATH,softcap=X, or softcap=none";
  } else if (MatchesAny(key, vocab_sizes)) {
    if (overrides.vocab_size ||
        (config.vocab_sizes.size() == 1 && value == config.vocab_sizes[0])) {
      return;
    }
    remedy = "state the number of logits with NAME=PATH,vocab_size=N";
  } else if (MatchesAny(key, scales)) {
    if (overrides.logit_scale || value == 1) return;
    remedy = "state the factor on the logits with NAME=PATH,logit_scale=X";
  } else if (MatchesAny(key, others)) {
    remedy = "compute the weight in Python, and use put_head";
  } else {
    return;
  }
  Refuse("{}: got {}, whose meaning for model_type '{}' is unknown; {}", key,
         value.is_primitive() ? value.dump().substr(0, 80) : value.type_name(), config.model_type,
         remedy);
}

ModelConfig Interpret(Settings settings, const Overrides& overrides) {
  const ModelType type(settings);
  RefuseUnsupported(type, settings);
  ModelConfig config;
  config.model_type = type.name();
  config.verified = type.verified();
  config.has_head_transform = type.has_head_transform();
  config.tied = settings.GetOuter<bool>("tie_word_embeddings");
  if (!config.tied && type.tied_by_default()) config.tied = true;
  for (const char* key :
       {"vocab_size", "padded_vocab_size", "decoder_vocab_size", "tgt_vocab_size"}) {
    if (const auto size = settings.Get<int64_t>(key)) config.vocab_sizes.push_back(*size);
  }
  if (type.Is({"apertus1p5*"})) {  // may store a head with fewer rows than its embedding
    if (const auto size = settings.Get<int64_t>("output_vocab_size"))
      config.vocab_sizes.push_back(*size);
  }
  config.used_vocab = overrides.vocab_size ? overrides.vocab_size : UsedVocabOf(type, settings);
  config.logit_scale =
      overrides.logit_scale ? *overrides.logit_scale : LogitScaleOf(type, settings);
  config.softcap = overrides.softcap ? *overrides.softcap : SoftcapOf(type, settings);
  settings.ForEachUnread([&](const std::string& key, const json& value) {
    RefuseIfSuspect(key, value, config, overrides);
  });
  return config;
}

}  // namespace

ModelConfig ParseConfig(const std::string& text, const Overrides& overrides) {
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
    return Interpret(Settings(root), overrides);
  } catch (const json::exception& error) {
    Refuse("is malformed: {}", error.what());
  }
}

}  // namespace lossd::checkpoint
