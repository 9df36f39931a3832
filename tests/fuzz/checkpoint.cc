// A checkpoint folder. The input's lines are a safetensors header, config.json, an index, and what
// follows the path in `--head`. The bits of its first byte choose whether the header gets a valid
// length and data, which of the other files exist, and whether a tensor is named.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "lossd/error.h"
#include "server/store/checkpoint/load.h"
#include "server/store/checkpoint/safetensors.h"
#include "tests/fuzz/require.h"

namespace lossd {
namespace {

namespace fs = std::filesystem;

struct Folder {
  Folder() { fs::create_directory(path); }
  Folder(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  void Put(const char* name, const std::string& content, bool exists) const {
    fs::remove(path / name);
    if (exists) std::ofstream(path / name, std::ios::binary) << content;
  }

  const fs::path path = fs::temp_directory_path() / ("lossd-fuzz-" + std::to_string(getpid()));
};

template <class Call>
void AcceptOrRefuse(Call call) {
  try {
    call();
  } catch (const Error& error) {
    Require(error.code() == Code::kInvalidArgument, error.what());
  }
}

// A safetensors file: the header's length, the header, and as much data as its last offset says.
std::string Framed(const std::string& header) {
  const uint64_t length = header.size();
  const uint64_t data = std::strtoull(header.c_str() + (header.rfind(',') + 1), nullptr, 10);
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data % 4096, 'x');
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const auto chosen = [&](int bit) { return (data[0] >> bit & 1) != 0; };
  const std::string rest(data + 1, data + size);
  std::array<std::string, 4> parts;
  std::istringstream lines(rest);
  for (std::string& part : parts) std::getline(lines, part);
  const std::string file = chosen(0) ? Framed(parts[0]) : rest;

  AcceptOrRefuse([&] {
    std::istringstream stream(file);
    for (const auto& [name, entry] : checkpoint::ReadHeader(stream)) {
      Require(
          entry.offset >= 8 && entry.bytes >= 0 && entry.bytes <= std::ssize(file) - entry.offset,
          "a tensor lies outside the file");
      AcceptOrRefuse([&tensor = name, &fields = entry] {
        Require(checkpoint::LayoutOf(tensor, fields).bytes() == fields.bytes, "sizes disagree");
      });
    }
  });

  static const Folder folder;
  folder.Put("part.safetensors", file, true);
  folder.Put("config.json", parts[1], chosen(1));
  folder.Put("model.safetensors.index.json", parts[2], chosen(2));
  AcceptOrRefuse([&] {
    // Without a slash, the overrides cannot name a path outside the folder.
    std::erase(parts[3], '/');
    const std::string spec = "head=" + folder.path.string() + (chosen(3) ? "#wte.weight" : "") +
                             (parts[3].empty() ? "" : "," + parts[3]);
    const checkpoint::Loaded loaded = checkpoint::Load(spec, *OpenBackend({}), [](auto&&...) {});
    Require(loaded.weight.shape.size() == 2 && loaded.weight.bytes() <= std::ssize(file),
            "the head is not a matrix from the file");
    Require(!loaded.head.bias || loaded.head.bias->shape == Shape{loaded.weight.shape[0]},
            "the bias does not have one value for each row");
  });
  return 0;
}

}  // namespace lossd
