#include "server/store/checkpoint/load.h"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/fail.h"
#include "kernels/arrays.h"
#include "server/store/checkpoint/config.h"
#include "server/store/checkpoint/safetensors.h"

namespace lossd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr int64_t kReadBytes = 32 << 20;

// Under any prefix, such as "language_model.".
const std::vector<std::string> kHeads = {"lm_head.weight", "embed_out.weight"};
const std::vector<std::string> kEmbeddings = {"embed_tokens.weight", "wte.weight",
                                              "embed_in.weight", "word_embeddings.weight"};

// Puts the file's name before any refusal.
template <class Read>
auto In(const fs::path& path, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.code() != Code::kInvalidArgument) throw;
    Refuse("{}: {}", path.string(), error.what());
  }
}

std::ifstream Open(const fs::path& path) {
  std::ifstream file;
  if (fs::is_regular_file(path)) file.open(path, std::ios::binary);
  if (!file.is_open())
    Refuse("cannot be read: {}", fs::exists(path) ? "no access" : "no such file");
  return file;
}

std::string TextOf(const fs::path& path) {
  std::ostringstream text;
  text << Open(path).rdbuf();
  return text.str();
}

// A model's folder in a hub cache stands for the snapshot of its main branch.
fs::path Snapshot(const fs::path& folder) {
  if (!fs::is_directory(folder / "snapshots")) return folder;
  std::string commit;
  std::ifstream(folder / "refs" / "main") >> commit;
  if (commit.empty() || commit.find_first_of("/.") != std::string::npos) {
    Refuse("{}: has no refs/main; name one of its snapshots", folder.string());
  }
  return folder / "snapshots" / commit;
}

// Which file holds each tensor.
class Files {
 public:
  explicit Files(fs::path path) {
    if (fs::is_directory(path)) path = MainFileIn(Snapshot(path));
    folder_ = fs::absolute(path).parent_path();
    if (path.extension() == ".json") {
      In(path, [&] { ReadIndex(path); });
    } else {
      for (const auto& [name, entry] : HeaderOf(path)) files_[name] = path;
    }
  }

  const fs::path& folder() const { return folder_; }
  bool Has(const std::string& name) const { return files_.contains(name); }

  std::vector<std::string> EndingIn(const std::vector<std::string>& endings) const {
    std::vector<std::string> names;
    for (const auto& [name, file] : files_) {
      for (const std::string& ending : endings) {
        if (name == ending || name.ends_with("." + ending)) names.push_back(name);
      }
    }
    return names;
  }

  Tensor Read(const std::string& name, Backend& backend, const Progress& progress,
              const PlaceHead& place = nullptr) const {
    const fs::path& path = files_.at(name);
    const Header header = HeaderOf(path);
    return In(path, [&] {
      if (!header.contains(name)) Refuse("lacks '{}', which the index puts there", name);
      const Tensor layout = LayoutOf(name, header.at(name));
      Tensor tensor = place ? place(backend, name, layout) : Allocated(backend, layout);
      std::ifstream file = Open(path);
      file.seekg(header.at(name).offset);
      std::vector<char> part(std::min(kReadBytes, tensor.bytes()));
      for (int64_t done = 0; done < tensor.bytes();) {
        const int64_t size = std::min(kReadBytes, tensor.bytes() - done);
        if (!file.read(part.data(), size)) Refuse("was truncated while '{}' was being read", name);
        StoreBytes(backend, tensor, done, part.data(), size);
        progress(name, done += size, tensor.bytes());
      }
      return tensor;
    });
  }

 private:
  static fs::path MainFileIn(const fs::path& folder) {
    for (const char* name : {"model.safetensors", kIndex}) {
      if (fs::exists(folder / name)) return folder / name;
    }
    std::vector<fs::path> found;
    for (const fs::path& path : fs::directory_iterator(folder)) {
      if (path.extension() == ".safetensors") found.push_back(path);
    }
    if (found.size() == 1) return found.front();
    Refuse("{}: has {} safetensors files, want one, or {}", folder.string(), found.size(), kIndex);
  }

  static Header HeaderOf(const fs::path& path) {
    return In(path, [&] {
      std::ifstream file = Open(path);
      return ReadHeader(file);
    });
  }

  // A downloaded index must not lead out of its checkpoint. A snapshot's files are links into its
  // cache.
  void ReadIndex(const fs::path& path) {
    const fs::path real = fs::weakly_canonical(folder_);
    const bool cached = real.parent_path().filename() == "snapshots";
    const fs::path root = cached ? real.parent_path().parent_path().parent_path() : real;
    try {
      const auto index = nlohmann::json::parse(TextOf(path));
      for (const auto& item : index.at("weight_map").items()) {
        const fs::path name = item.value().get<std::string>();
        const fs::path inside = fs::weakly_canonical(real / name).lexically_relative(root);
        if (name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0 ||
            inside.empty() || *inside.begin() == "..") {
          Refuse("weight_map: got '{}', want a file within {}", name.string(), root.string());
        }
        files_[item.key()] = folder_ / name;
      }
    } catch (const nlohmann::json::exception& error) {
      Refuse("is no index of safetensors files: {}", error.what());
    }
  }

  fs::path folder_;
  std::map<std::string, fs::path> files_;
};

// A stored head wins over the embedding, even in a model that says they are tied.
std::string ChooseWeight(const Files& files, const ModelConfig& config) {
  std::vector<std::string> names = files.EndingIn(kHeads);
  if (names.empty() && config.tied.value_or(false)) names = files.EndingIn(kEmbeddings);
  if (names.size() == 1) return names.front();
  const std::string found =
      !names.empty() ? fmt::format("several heads ({})", fmt::join(names, ", "))
      : config.tied  ? fmt::format("no head, though tie_word_embeddings is {}", *config.tied)
                     : "no head, and no config.json that ties it to the embedding";
  Refuse("the checkpoint has {}; name the tensor with NAME=PATH#TENSOR", found);
}

// That of the weight's own module, or a tied head's.
std::optional<std::string> ChooseBias(const Files& files, const std::string& weight) {
  std::vector<std::string> names;
  if (weight.ends_with("weight")) names = {weight.substr(0, weight.size() - 6) + "bias"};
  const std::vector<std::string> embeddings = files.EndingIn(kEmbeddings);
  if (std::count(embeddings.begin(), embeddings.end(), weight) > 0) {
    names = files.EndingIn({"lm_head.bias", "embed_out.bias"});
  }
  if (names.size() > 1) Refuse("the checkpoint has several biases ({})", fmt::join(names, ", "));
  return !names.empty() && files.Has(names[0]) ? std::optional(names[0]) : std::nullopt;
}

}  // namespace

Loaded Load(const std::string& spec, Backend& backend, const Progress& progress,
            const PlaceHead& place) {
  const size_t equals = spec.find('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == spec.size()) {
    Refuse("head: got '{}', want NAME=PATH or NAME=PATH#TENSOR", spec);
  }
  std::string path = spec.substr(equals + 1);
  Loaded loaded{.weight = {}, .head = {spec.substr(0, equals)}};
  if (const size_t mark = path.rfind('#'); mark != std::string::npos && !fs::exists(path)) {
    loaded.source = path.substr(mark + 1);
    path.resize(mark);
  }
  const Files files(path);
  const fs::path settings = files.folder() / "config.json";
  const ModelConfig config = fs::exists(fs::symlink_status(settings))
                                 ? In(settings, [&] { return ParseConfig(TextOf(settings)); })
                                 : ModelConfig();
  const bool chosen = loaded.source.empty();
  if (chosen) loaded.source = In(path, [&] { return ChooseWeight(files, config); });
  if (!files.Has(loaded.source)) Refuse("{}: has no tensor '{}'", path, loaded.source);

  loaded.weight = files.Read(loaded.source, backend, progress, place);
  const Shape& shape = loaded.weight.shape;
  if (shape.size() != 2 || (chosen && shape[0] != config.vocab.value_or(shape[0]))) {
    Refuse("{}: '{}' is {}, want [V, H]{}", path, loaded.source, Describe(shape),
           config.vocab ? fmt::format(" with config.json's vocab_size of {}", *config.vocab) : "");
  }
  if (const auto bias = In(path, [&] { return ChooseBias(files, loaded.source); })) {
    loaded.head.bias = files.Read(*bias, backend, progress);
  }
  loaded.head.logit_scale = config.logit_scale;
  loaded.head.softcap = config.softcap;
  return loaded;
}

}  // namespace lossd::checkpoint
