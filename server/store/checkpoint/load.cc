#include "server/store/checkpoint/load.h"

#include <fmt/format.h>

#include "kernels/arrays.h"
#include "server/store/checkpoint/config.h"
#include "server/store/checkpoint/head_tensors.h"
#include "server/store/checkpoint/spec.h"

namespace lossd::checkpoint {
namespace {

// How many of the weight's rows make logits. The checkpoint's own vocabulary size is checked only
// if the operator named neither a tensor nor a size.
int64_t UsedRows(const std::string& weight, const Shape& shape, const ModelConfig& config,
                 const HeadSpec& spec) {
  const std::vector<int64_t>& sizes = config.vocab_sizes;
  const bool checked = spec.tensor.empty() && !spec.overrides.vocab_size && !sizes.empty();
  if (shape.size() != 2 || (checked && shape[0] != config.used_vocab &&
                            std::count(sizes.begin(), sizes.end(), shape[0]) == 0)) {
    Refuse("'{}' is {}, want [V, H]{}", weight, Describe(shape),
           checked ? fmt::format(" with config.json's vocab_size of {}; state another with "
                                 "NAME=PATH,vocab_size=N",
                                 sizes[0])
                   : "");
  }
  if (spec.overrides.vocab_size > shape[0]) {
    Refuse("vocab_size: got {}, want at most the {} rows of '{}'", *spec.overrides.vocab_size,
           shape[0], weight);
  }
  return std::min(shape[0], config.used_vocab.value_or(shape[0]));
}

// The bias as a vector of `used_rows`. It is stored as [V], or by BART as [1, V].
Tensor BiasLayout(const Files& files, const std::string& name, int64_t rows, int64_t used_rows) {
  Tensor bias = files.Layout(name);
  if (bias.shape != Shape{rows} && bias.shape != Shape{1, rows}) {
    Refuse("bias: got '{}' of {}, want [{}]", name, Describe(bias.shape), rows);
  }
  bias.shape = {used_rows};
  return bias;
}

std::vector<std::string> Warnings(const ModelConfig& config, const HeadExtras& extras,
                                  const Overrides& overrides) {
  std::vector<std::string> warnings;
  if (!config.verified && !(overrides.logit_scale && overrides.softcap)) {
    warnings.push_back(fmt::format(
        "{}, so its logits may differ from the model's; compare them, then state "
        "NAME=PATH,logit_scale={},softcap={} or the right values",
        config.model_type.empty()
            ? "no config.json gives a model_type, and the head is not verified"
            : fmt::format("model_type '{}' is not verified", config.model_type),
        config.logit_scale, config.softcap == 0 ? "none" : fmt::to_string(config.softcap)));
  }
  if (extras.has_transform) {
    warnings.push_back(fmt::format(
        "model_type '{}' has further layers between its last hidden state and the head, which are "
        "not applied; pass their output as the hidden states",
        config.model_type));
  }
  return warnings;
}

}  // namespace

Loaded Load(const std::string& text, Backend& backend, const Progress& progress,
            const PlaceHead& place) {
  const HeadSpec spec = ParseHeadSpec(text);
  const Files files(spec.path);
  const std::string settings = files.ReadConfig().value_or("{}");
  const ModelConfig config =
      NamingFile(files.config_path(), [&] { return ParseConfig(settings, spec.overrides); });

  const auto in_checkpoint = [&](auto step) { return NamingFile(spec.path, step); };
  const std::string weight =
      spec.tensor.empty() ? in_checkpoint([&] { return FindWeight(files, config); }) : spec.tensor;
  if (!files.Has(weight)) Refuse("{}: has no tensor '{}'", spec.path, weight);
  Tensor layout = files.Layout(weight);
  const int64_t used_rows =
      in_checkpoint([&] { return UsedRows(weight, layout.shape, config, spec); });
  const int64_t rows = std::exchange(layout.shape[0], used_rows);
  const HeadExtras extras = in_checkpoint([&] { return FindExtras(files, weight, config, spec); });

  NamedHead head;
  head.name = spec.name;
  head.logit_scale = config.logit_scale;
  head.softcap = config.softcap;
  if (extras.bias) {
    head.bias = Allocated(
        backend, in_checkpoint([&] { return BiasLayout(files, *extras.bias, rows, used_rows); }));
    files.ReadInto(*head.bias, *extras.bias, backend, progress);
  }
  Loaded loaded{place ? place(backend, weight, layout) : Allocated(backend, layout), head, weight,
                Warnings(config, extras, spec.overrides)};
  files.ReadInto(loaded.weight, weight, backend, progress);
  return loaded;
}

}  // namespace lossd::checkpoint
