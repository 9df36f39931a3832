// NCCL, loaded only to shard. Its header is not part of the CUDA toolkit, so the little of its
// stable interface that lossd calls is declared here.

#include <dlfcn.h>
#include <spdlog/spdlog.h>

#include <array>
#include <filesystem>

#include "base/fail.h"
#include "server/shard/collectives.h"

namespace lossd::shard {
namespace {

constexpr int kOldestVersion = 22700;  // the first for CUDA 13
constexpr int kUint8 = 1;
constexpr int kFloat32 = 7;
constexpr int kSum = 0;

struct UniqueId {
  std::array<char, 128> bytes;
};

void* LoadLibrary() {
  namespace fs = std::filesystem;
  const char* home = std::getenv("CUDA_HOME");
  // The one that pip put beside this package, one on the loader's path, the toolkit's.
  for (const fs::path& folder :
       {fs::read_symlink("/proc/self/exe").parent_path() / "../nvidia/nccl/lib", fs::path(),
        fs::path(home != nullptr ? home : "/usr/local/cuda") / "lib64"}) {
    if (void* library = dlopen((folder / "libnccl.so.2").c_str(), RTLD_NOW)) return library;
  }
  Fail(Code::kFailedPrecondition,
       "cannot load libnccl.so.2: install PyTorch for CUDA 13 beside lossd, or put NCCL's folder "
       "in LD_LIBRARY_PATH");
}

template <class Result, class... Arguments>
Result Invoke(const char* name, Arguments... arguments) {
  static void* const library = LoadLibrary();
  void* function = dlsym(library, name);
  if (function == nullptr) Fail(Code::kFailedPrecondition, "NCCL lacks {}", name);
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

// The arguments must have exactly the function's types.
template <class... Arguments>
void Call(const char* name, Arguments... arguments) {
  const int status = Invoke<int>(name, arguments...);
  if (status == 0) return;
  Fail(Code::kUnavailable, "{} failed: {}: {}", name,
       Invoke<const char*>("ncclGetErrorString", status),
       Invoke<const char*>("ncclGetLastError", static_cast<void*>(nullptr)));
}

// The communicator is never destroyed or aborted. Either can block, and an abort would let the
// stream go on with half a sum. The process ends instead.
class Nccl : public Collectives {
 public:
  Nccl(const Options& options, void* stream, const Exchange& exchange) : stream_(stream) {
    setenv("NCCL_RAS_ENABLE", "0", /*overwrite=*/0);  // It would listen on a fixed port.
    setenv("NCCL_COMM_BLOCKING", "1", /*overwrite=*/1);
    int version = 0;
    Call("ncclGetVersion", &version);
    if (version < kOldestVersion) {
      Fail(Code::kFailedPrecondition, "NCCL: got version {}, want {} or later", version,
           kOldestVersion);
    }
    UniqueId id{};
    if (options.rank == 0) Call("ncclGetUniqueId", &id);
    exchange({id.bytes.begin(), id.bytes.end()}).front().copy(id.bytes.data(), id.bytes.size());
    Call("ncclCommInitRank", &comm_, options.size, id, options.rank);
    if (options.rank == 0) spdlog::info("using NCCL {}", version);
  }

  void Broadcast(void* data, int64_t bytes) override {
    Call("ncclBroadcast", data, data, bytes, kUint8, 0, comm_, stream_);
  }
  void AllGather(void* own, void* all, int64_t bytes_each) override {
    Call("ncclAllGather", own, all, bytes_each, kUint8, comm_, stream_);
  }
  void Sum(std::span<float> numbers) override {
    Call("ncclReduce", numbers.data(), numbers.data(), numbers.size(), kFloat32, kSum, 0, comm_,
         stream_);
  }
  void Send(void* data, int64_t bytes, int to) override {
    Call("ncclSend", data, bytes, kUint8, to, comm_, stream_);
  }
  void Receive(void* data, int64_t bytes, int from) override {
    Call("ncclRecv", data, bytes, kUint8, from, comm_, stream_);
  }

 private:
  void* stream_;
  void* comm_ = nullptr;
};

}  // namespace

std::unique_ptr<Collectives> OpenNccl(const Options& options, void* stream,
                                      const Exchange& exchange) {
  return std::make_unique<Nccl>(options, stream, exchange);
}

}  // namespace lossd::shard
