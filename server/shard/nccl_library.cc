#include "server/shard/nccl_library.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <strings.h>
#include <unistd.h>

#include <sstream>
#include <thread>

#include "base/fail.h"

namespace lossd::shard {
namespace {

constexpr const char* kNcclName = "libnccl.so.2";
constexpr int kOldestNccl = 22'700;  // 2.27.0

std::string NcclVersionText(int code) {
  return fmt::format("{}.{}.{}", code / 10'000, code / 100 % 100, code % 100);
}

std::string VariableOr(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

bool HostHasRdma() {
  std::error_code absent;
  return !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent;
}

void LogNcclLine(int rank, const std::string& line, bool expects_rdma) {
  constexpr std::string_view kChosen = "Using network ";
  const size_t at = line.find(kChosen);
  if (at == std::string::npos) {
    const bool warning = line.find("NCCL WARN") != std::string::npos;
    return spdlog::log(warning ? spdlog::level::warn : spdlog::level::debug, "rank {}: {}", rank,
                       line);
  }
  const std::string network = line.substr(at + kChosen.size());
  spdlog::info("rank {}: between hosts, NCCL uses the network {}", rank, network);
  if (network == "Socket" && expects_rdma) {
    spdlog::warn(
        "rank {}: that is TCP, though this host has RDMA devices; NCCL needs libibverbs, its "
        "providers and /dev/infiniband, and NCCL_DEBUG=INFO shows what it lacks",
        rank);
  }
}

}  // namespace

std::vector<std::filesystem::path> NcclCandidates() {
  namespace fs = std::filesystem;
  std::vector<fs::path> paths = {fs::read_symlink("/proc/self/exe").parent_path() /
                                 "../nvidia/nccl/lib" / kNcclName};
  // Each by itself, as the loader would stop at the first.
  std::istringstream folders(VariableOr("LD_LIBRARY_PATH", ""));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty()) paths.push_back(fs::path(folder) / kNcclName);
  }
  paths.emplace_back(kNcclName);
  paths.push_back(fs::path(VariableOr("CUDA_HOME", "/usr/local/cuda")) / "lib64" / kNcclName);
  // The bare name gives any copy that has been tried, if that could not be unloaded.
  for (const char* folder : {"/usr/lib/x86_64-linux-gnu", "/usr/lib64"}) {
    paths.push_back(fs::path(folder) / kNcclName);
  }
  return paths;
}

void* LoadNccl(const std::vector<std::filesystem::path>& candidates) {
  std::string passed_over;
  for (const std::filesystem::path& path : candidates) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      const std::string problem = dlerror();
      if (std::error_code absent; std::filesystem::exists(path, absent))
        passed_over += "; " + problem;
      continue;
    }
    int version = 0;
    void* const get_version = dlsym(library, "ncclGetVersion");
    if (get_version != nullptr) reinterpret_cast<int (*)(int*)>(get_version)(&version);
    if (version >= kOldestNccl) {
      spdlog::info("using NCCL {} from {}{}", NcclVersionText(version), path.string(), passed_over);
      return library;
    }
    passed_over +=
        fmt::format("; {} is {}, which is too old", path.string(), NcclVersionText(version));
    dlclose(library);
  }
  Fail(Code::kFailedPrecondition,
       "cannot load {} of version {} or later: install PyTorch for CUDA 13 beside lossd, or put "
       "NCCL's folder in LD_LIBRARY_PATH{}",
       kNcclName, NcclVersionText(kOldestNccl), passed_over);
}

void CaptureNcclLog(int rank) {
  const std::string level = VariableOr("NCCL_DEBUG", "");
  const bool verbose =
      strcasecmp(level.c_str(), "INFO") == 0 || strcasecmp(level.c_str(), "TRACE") == 0;
  int ends[2];
  if (verbose || std::getenv("NCCL_DEBUG_FILE") != nullptr || pipe2(ends, O_CLOEXEC) != 0) return;
  const bool expects_rdma = HostHasRdma() && VariableOr("NCCL_IB_DISABLE", "0") == "0" &&
                            VariableOr("NCCL_SOCKET_IFNAME", "") != "lo";
  setenv("NCCL_DEBUG", "INFO", /*overwrite=*/1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT", /*overwrite=*/1);
  setenv("NCCL_DEBUG_FILE", fmt::format("/proc/self/fd/{}", ends[1]).c_str(), /*overwrite=*/1);
  // Both ends and the thread last as long as the process, as NCCL does.
  std::thread([rank, expects_rdma, from = ends[0]] {
    std::string text;
    for (char part[4096];;) {
      const ssize_t size = read(from, part, sizeof part);
      if (size < 0 && errno == EINTR) continue;
      if (size <= 0) return;
      text.append(part, size);
      for (size_t end = 0; (end = text.find('\n')) != std::string::npos; text.erase(0, end + 1)) {
        if (end > 0) LogNcclLine(rank, text.substr(0, end), expects_rdma);
      }
    }
  }).detach();
}

}  // namespace lossd::shard
