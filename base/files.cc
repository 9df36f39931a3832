#include "base/files.h"

#include <cstdio>
#include <cstring>
#include <memory>

#include "base/fail.h"

namespace lossd {

std::string ReadFile(const std::string& field, const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string text;
  char part[4096];
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    text.append(part, std::fread(part, 1, sizeof part, file.get()));
  }
  if (!file || std::ferror(file.get()) != 0) {
    Refuse("{}: cannot read {}: {}", field, path, std::strerror(errno));
  }
  return text;
}

}  // namespace lossd
