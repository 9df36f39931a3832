#include "server/store/checkpoint/head_tensors.h"

#include <fmt/format.h>

#include <cstring>
#include <set>

#include "server/store/checkpoint/glob.h"

namespace lossd::checkpoint {
namespace {

using Names = std::vector<std::string>;

// The patterns in this file are matched against "." + the tensor's name, so that "*.x" is the
// module x under any prefix or none, and ".x" is x at the top level alone.
bool Matches(const std::string& name, const Globs& modules, const std::string& suffix = "") {
  Globs globs = modules;
  for (std::string& glob : globs) glob += suffix;
  return MatchesAny("." + name, globs);
}

Names Select(const Names& names, const Globs& modules, const std::string& suffix = "") {
  Names selected;
  std::copy_if(names.begin(), names.end(), std::back_inserter(selected),
               [&](const std::string& name) { return Matches(name, modules, suffix); });
  return selected;
}

// Modules that are a head wherever they occur, and whose other tensors belong to it.
const Globs kHeads = {"*.lm_head", "*.embed_out"};
const Globs kMaskedHeads = {"*.predictions", "*.generator_lm_head", "*.vocab_projector"};
// Names that a head has in some models, and other layers have elsewhere.
const Globs kOtherHeads = {
    "*.lm_head.decoder",            // RoBERTa
    "*.predictions.decoder",        // BERT
    "*.generator_lm_head",          // ELECTRA
    "*.vocab_projector",            // DistilBERT
    "*.lm_head.out_proj",           // T5Gemma
    "*.transformer.output_layer",   // ChatGLM
    "*.unembed",                    // Inkling
    ".head",                        // DeepSeek-V4, RWKV
    ".output",                      // InternLM2, Mistral Large 4
    ".language_model.output",       // InternVL2
    ".decoder",                     // ModernBERT
    ".cls",                         // UltraBERT
    ".head.decoder",                // UltraVBERT
    ".output_projection",           // BioGPT
    "*.decoder.output_projection",  // FSMT
    ".proj_out",                    // Whisper
    ".pred_layer.proj",             // XLM
    ".lm_loss",                     // XLNet
};
const Globs kEmbeddings = {"*.embed_tokens",
                           "*.wte",
                           "*.embed_in",
                           "*.word_embedding",
                           "*.word_embeddings",
                           "*.tok_embeddings",
                           "*.tokens_embed",
                           ".transformer.w",
                           ".transformer.embeddings",
                           ".backbone.embedding*",
                           ".rwkv.embeddings",
                           "*.llm.embed"};

// "a.b." for "a.b.c", and "" for "c".
std::string ParentOf(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

Names StoredHeads(const Files& files, const ModelConfig& config) {
  Names heads = Select(files.Names(), kHeads, ".weight");
  if (!heads.empty()) return heads;
  heads = Select(files.Names(), kOtherHeads, ".weight");
  // A classifier or a value head may have such a name too, but has fewer rows.
  std::erase_if(heads, [&](const std::string& name) {
    const Shape shape = files.ShapeOf(name);
    if (shape.size() != 2) return true;
    return !config.vocab_sizes.empty() &&
           shape[0] < std::min(config.vocab_sizes[0], config.used_vocab.value_or(INT64_MAX));
  });
  return heads;
}

// An encoder-decoder or multimodal model may store several embeddings. Its head is the shared one,
// or else that of the part that writes text.
Names TiedHeads(const Files& files) {
  const Names all = files.Names();
  Names shared = Select(all,
                        {".shared", ".model.shared", ".led.shared", "*.language_model.shared",
                         "*.language_model.model.shared"},
                        ".weight");
  if (!shared.empty()) return shared;
  const Names embeddings = Select(all, kEmbeddings, ".weight");
  const Names decoder =
      Select(embeddings, {".decoder.*", ".model.decoder.*", "*.language_model.*"});
  return decoder.empty() ? embeddings : decoder;
}

// The biases that could go with `weight`, best first. Later ones are the same parameter under
// another name: BERT stores its bias in the head's linear layer, in that layer's parent, or in
// both.
Names BiasAliases(const Files& files, const std::string& weight, bool tied) {
  const Names all = files.Names();
  Names biases;
  if (tied) {
    biases = Select(all, kOtherHeads, ".bias");
    const Shape per_token = {files.ShapeOf(weight)[0]};
    std::erase_if(biases,
                  [&](const std::string& name) { return files.ShapeOf(name) != per_token; });
    if (biases.empty())
      biases = Select(all, {"*.lm_head", "*.embed_out", "*.predictions"}, ".bias");
    if (biases.size() > 1) {
      Refuse("the checkpoint has several biases ({})", fmt::join(biases, ", "));
    }
  } else if (weight.ends_with("weight")) {
    biases = {weight.substr(0, weight.size() - std::strlen("weight")) + "bias"};
  }
  if (!biases.empty() && biases[0].ends_with(".decoder.bias")) {
    biases.push_back(biases[0].substr(0, biases[0].size() - std::strlen("decoder.bias")) + "bias");
  }
  std::erase_if(biases, [&](const std::string& name) { return !files.Has(name); });
  // BART and its relatives add theirs outside the head's module.
  return biases.empty() ? Select(all, {".final_logits_bias"}) : biases;
}

// The tensors that look as if they act on the logits of `weight`. Includes weights and biases.
std::set<std::string> Suspects(const Files& files, const std::string& weight, bool tied) {
  std::string module = ParentOf(weight);
  if (Matches(module, {"*.lm_head.*.", "*.predictions.*."})) {
    module = ParentOf(module.substr(0, module.size() - 1));
  }
  std::set<std::string> suspects;
  for (const std::string& name : files.Names()) {
    const bool in_head = tied ? Matches(name, kHeads, ".*") || Matches(name, kMaskedHeads, ".*")
                              : !module.empty() && name.starts_with(module);
    // The component at which this name parts from the weight's. Deeper ones belong to inner layers
    // or to other towers, such as a vision encoder's logit_scale.
    const auto common = std::mismatch(name.begin(), name.end(), weight.begin(), weight.end()).first;
    const std::string rest = name.substr(ParentOf({name.begin(), common}).size());
    const bool beside_head = MatchesAny(rest.substr(0, rest.find('.')),
                                        {"*logit*", "lm_head_*", "output_scal*", "output_mult*"});
    if (in_head || beside_head) suspects.insert(name);
  }
  // Whatever its name, one float for each token is a bias or a scale, unless it is the bias of
  // another linear layer. Other shards are not opened for this.
  const Header header = files.HeaderWith(weight);
  const Shape& shape = header.at(weight).shape;
  for (const auto& [name, entry] : header) {
    const bool per_token = MatchesAny(entry.dtype, {"BF16", "F16", "F32", "F64"}) &&
                           (entry.shape == Shape{shape[0]} || entry.shape == Shape{1, shape[0]});
    const bool in_layer = files.Has(ParentOf(name) + "weight") || Matches(name, {"*.[0-9]*.*"});
    if (per_token && shape[0] != shape[1] && !in_layer) suspects.insert(name);
  }
  return suspects;
}

}  // namespace

std::string FindWeight(const Files& files, const ModelConfig& config) {
  // A stored head wins even in a model that says it is tied, as it does in Transformers.
  Names names = StoredHeads(files, config);
  if (names.empty() && config.tied.value_or(false)) names = TiedHeads(files);
  if (names.size() == 1) return names.front();
  const std::string found =
      !names.empty() ? fmt::format("several heads ({})", fmt::join(names, ", "))
      : config.tied  ? fmt::format("no head, though tie_word_embeddings is {}", *config.tied)
                     : "no head, and no config.json that ties it to the embedding";
  Refuse("the checkpoint (model_type '{}') has {}; name the tensor with NAME=PATH#TENSOR",
         config.model_type, found);
}

HeadExtras FindExtras(const Files& files, const std::string& weight, const ModelConfig& config,
                      const HeadSpec& spec) {
  // A tied head keeps its bias and its other tensors under its own name, not the embedding's. A
  // tensor of unknown name stands in for a head in the same way, if the checkpoint stores none.
  const bool stored = Matches(weight, kHeads, ".weight") || Matches(weight, kOtherHeads, ".weight");
  const bool has_own_bias = files.Has(ParentOf(weight) + "bias");
  const bool tied = Matches(weight, kEmbeddings, ".weight") ||
                    (!stored && !has_own_bias && StoredHeads(files, config).empty());
  const Names biases = BiasAliases(files, weight, tied);

  HeadExtras extras;
  if (!biases.empty()) extras.bias = biases.front();
  extras.has_transform = config.has_head_transform;
  for (const std::string& name : Suspects(files, weight, tied)) {
    if (name == weight || std::count(biases.begin(), biases.end(), name) > 0) continue;
    if (Matches(name, kHeads, ".weight") || Matches(name, kOtherHeads, ".weight")) continue;
    if (name.ends_with("._extra_state")) continue;  // Transformer Engine's bookkeeping
    const bool is_transform =
        Matches(name, {"*.dense", "*.transform", "*[nN]orm", "*.linear?"}, ".*");
    if (is_transform && (config.has_head_transform || !spec.tensor.empty())) {
      extras.has_transform = true;
      continue;
    }
    if (is_transform) {
      Refuse(
          "'{}' looks like a layer in front of the head, which is not applied; if the hidden "
          "states will have passed through it, say so with NAME=PATH#{}",
          name, weight);
    }
    const Shape shape = files.ShapeOf(name);
    const bool scalar = shape.empty() || shape == Shape{1};
    if (scalar && spec.overrides.logit_scale) continue;
    Refuse("'{}' looks as if it changes the logits of model_type '{}', and is not applied; {}",
           name, config.model_type,
           scalar ? "state the factor on the logits with NAME=PATH,logit_scale=X"
                  : "fold it into the weight or bias in Python, and use put_head");
  }
  return extras;
}

}  // namespace lossd::checkpoint
