#include "kernels/backend.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/fail.h"
#include "kernels/cpu/backend.h"

namespace lossd {
namespace {

// Loaded at run time, so that one build serves machines with and without a GPU.
const CudaPlugin& Cuda() {
  static const CudaPlugin* const plugin = [] {
    namespace fs = std::filesystem;
    constexpr const char* kLibrary = "liblossd_cuda.so";
    Dl_info self{};
    dladdr(reinterpret_cast<void*>(&Cuda), &self);
    void* library = nullptr;
    std::string problem = "this build is CPU-only; rebuild with nvcc on the PATH";
    // Beside the module that holds this code, beside the program, then on the loader's path.
    for (const fs::path& path :
         {fs::path(self.dli_fname).replace_filename(kLibrary),
          fs::read_symlink("/proc/self/exe").replace_filename(kLibrary), fs::path(kLibrary)}) {
      library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (library != nullptr) break;
      if (fs::exists(path)) problem = dlerror();
    }
    if (library == nullptr) Fail(Code::kFailedPrecondition, "no CUDA backend: {}", problem);
    return static_cast<const CudaPlugin*>(dlsym(library, "lossd_cuda_plugin"));
  }();
  return *plugin;
}

}  // namespace

std::unique_ptr<Backend> OpenBackend(const Placement& placement) {
  if (placement.device.is_cpu()) return std::make_unique<cpu::CpuBackend>(placement.allocator);
  return std::unique_ptr<Backend>(Cuda().open(placement));
}

void* CreateStream(Device device) {
  return device.is_cpu() ? nullptr : Cuda().create_stream(device);
}

std::string CudaProblem() {
  try {
    OpenBackend({.device = {0}});
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace lossd
