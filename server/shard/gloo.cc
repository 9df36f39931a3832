// Loads the plugin that holds Gloo, and only for CPU ranks.
//
// Gloo links libibverbs, and a wheel carries a renamed copy of that. Were it linked into the
// program, the host's RDMA providers would register with that copy instead of the one that NCCL
// loads. NCCL would then see no device, and fall back to TCP.

#include <dlfcn.h>

#include <filesystem>

#include "base/fail.h"
#include "server/shard/collectives.h"

namespace lossd::shard {

std::unique_ptr<Collectives> OpenGloo(const Options& options, const std::string& host,
                                      const Exchange& exchange) {
  // Beside the program in a build or a wheel, and in the folder of libraries once installed.
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  auto path = folder / "liblossd_gloo.so";
  if (!std::filesystem::exists(path)) path = folder / LOSSD_TO_LIBRARIES / path.filename();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) Fail(Code::kFailedPrecondition, "cannot shard over CPUs: {}", dlerror());
  const auto* plugin = static_cast<const GlooPlugin*>(dlsym(library, "lossd_gloo_plugin"));
  return std::unique_ptr<Collectives>(plugin->open(options, host, exchange));
}

}  // namespace lossd::shard
