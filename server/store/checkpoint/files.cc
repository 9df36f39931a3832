#include "server/store/checkpoint/files.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "kernels/arrays.h"

namespace lossd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr int64_t kReadBytes = 32 << 20;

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

fs::path MainFileIn(const fs::path& folder) {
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

Header HeaderOf(const fs::path& path) {
  return NamingFile(path, [&] {
    std::ifstream file = Open(path);
    return ReadHeader(file);
  });
}

}  // namespace

Files::Files(fs::path path) {
  if (fs::is_directory(path)) path = MainFileIn(Snapshot(path));
  folder_ = fs::absolute(path).parent_path();
  if (path.extension() == ".json") {
    NamingFile(path, [&] { ReadIndex(path); });
    AddUnlistedTensors();
  } else {
    for (const auto& [name, entry] : HeaderOf(path)) files_[name] = path;
  }
}

// A downloaded index must not name files outside its checkpoint. In a hub cache a snapshot's files
// are links to blobs, so there the whole cache is allowed.
void Files::ReadIndex(const fs::path& path) {
  const fs::path real = fs::weakly_canonical(folder_);
  const bool cached = real.parent_path().filename() == "snapshots";
  const fs::path root = cached ? real.parent_path().parent_path().parent_path() : real;
  try {
    const auto index = nlohmann::json::parse(TextOf(path));
    for (const auto& item : index.at("weight_map").items()) {
      const fs::path name = item.value().get<std::string>();
      const fs::path inside = fs::weakly_canonical(real / name).lexically_relative(root);
      if (name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0 || inside.empty() ||
          *inside.begin() == "..") {
        Refuse("weight_map: got '{}', want a file within {}", name.string(), root.string());
      }
      files_[item.key()] = folder_ / name;
    }
  } catch (const nlohmann::json::exception& error) {
    Refuse("is no index of safetensors files: {}", error.what());
  }
}

// Transformers takes only the shards' names from an index, and loads all that they hold. So a head
// or a bias that the index leaves out still makes the model's logits.
void Files::AddUnlistedTensors() {
  std::set<fs::path> shards;
  for (const auto& [name, shard] : files_) shards.insert(shard);
  for (const fs::path& shard : shards) {
    try {
      for (const auto& [name, entry] : HeaderOf(shard)) files_.try_emplace(name, shard);
    } catch (const Error& error) {
      // A shard that was not downloaded is refused only once one of its tensors is needed.
      if (error.code() != Code::kInvalidArgument) throw;
    }
  }
}

std::optional<std::string> Files::ReadConfig() const {
  if (!fs::exists(fs::symlink_status(config_path()))) return std::nullopt;
  return NamingFile(config_path(), [&] { return TextOf(config_path()); });
}

std::vector<std::string> Files::Names() const {
  std::vector<std::string> names;
  names.reserve(files_.size());
  for (const auto& [name, file] : files_) names.push_back(name);
  return names;
}

Header Files::HeaderWith(const std::string& name) const {
  if (!Has(name)) Refuse("gained '{}' while it was being read", name);
  const fs::path& path = files_.at(name);
  Header header = HeaderOf(path);
  if (!header.contains(name)) {
    Refuse("{}: lacks '{}', which the index puts there", path.string(), name);
  }
  return header;
}

Tensor Files::Layout(const std::string& name) const {
  const Entry entry = HeaderWith(name).at(name);
  return NamingFile(files_.at(name), [&] { return LayoutOf(name, entry); });
}

void Files::ReadInto(Tensor& tensor, const std::string& name, Backend& backend,
                     const Progress& progress) const {
  const int64_t offset = HeaderWith(name).at(name).offset;
  const fs::path& path = files_.at(name);
  NamingFile(path, [&] {
    std::ifstream file = Open(path);
    file.seekg(offset);
    std::vector<char> part(std::min(kReadBytes, tensor.bytes()));
    for (int64_t done = 0; done < tensor.bytes();) {
      const int64_t size = std::min(kReadBytes, tensor.bytes() - done);
      if (!file.read(part.data(), size)) Refuse("was truncated while '{}' was being read", name);
      StoreBytes(backend, tensor, done, part.data(), size);
      progress(name, done += size, tensor.bytes());
    }
  });
}

}  // namespace lossd::checkpoint
