// The files of a checkpoint, and which of them holds each tensor.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/fail.h"
#include "kernels/backend.h"
#include "server/store/checkpoint/safetensors.h"

namespace lossd::checkpoint {

// Is told a tensor's name, and how many of how many bytes have been read.
using Progress = std::function<void(const std::string& tensor, int64_t done, int64_t bytes)>;

// Returns `read()`, and puts `path` in front of the message of any refusal.
template <class Read>
auto NamingFile(const std::filesystem::path& path, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.code() != Code::kInvalidArgument) throw;
    Refuse("{}: {}", path.string(), error.what());
  }
}

// Needs a shard only when asked about one of its tensors, so the others need not be downloaded.
class Files {
 public:
  // `path` is a safetensors file, an index, a folder with either, or a model in a hub cache.
  explicit Files(std::filesystem::path path);

  std::filesystem::path config_path() const { return folder_ / "config.json"; }
  // The text of config.json, if there is one.
  std::optional<std::string> ReadConfig() const;

  std::vector<std::string> Names() const;
  bool Has(const std::string& name) const { return files_.contains(name); }
  // The header of the file that holds `name`. It includes `name`.
  Header HeaderWith(const std::string& name) const;
  Shape ShapeOf(const std::string& name) const { return HeaderWith(name).at(name).shape; }
  // Type and shape. Refuses any type but BF16, F16 and F32.
  Tensor Layout(const std::string& name) const;

  // Fills `tensor` from the start of the stored tensor `name`, which must be at least as large.
  void ReadInto(Tensor& tensor, const std::string& name, Backend& backend,
                const Progress& progress) const;

 private:
  void ReadIndex(const std::filesystem::path& path);
  void AddUnlistedTensors();

  std::filesystem::path folder_;
  std::map<std::string, std::filesystem::path> files_;  // by tensor name
};

}  // namespace lossd::checkpoint
