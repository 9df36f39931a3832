#include "kernels/cuda/runtime.h"

#include <cstdint>
#include <map>
#include <string>

#include "base/mutex.h"

namespace lossd::cuda {
namespace {

Code CodeOf(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorNoDevice:
    case cudaErrorInitializationError:
      return Code::kFailedPrecondition;
    case cudaErrorECCUncorrectable:
    case cudaErrorContained:
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorTensorMemoryLeak:
    case cudaErrorMpsClientTerminated:
    case cudaErrorExternalDevice:
      return Code::kDataLoss;
    default:
      return Code::kInternal;
  }
}

CUcontext CurrentContext() {
  static const auto get =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(DriverFunction("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  get(&context);
  return context;
}

auto ContextSetter() {
  static const auto set =
      reinterpret_cast<decltype(&cuCtxSetCurrent)>(DriverFunction("cuCtxSetCurrent"));
  return set;
}

Gpu Open(int index) {
  int count = 0;
  Check(cudaGetDeviceCount(&count), "looking for GPUs (CUDA 13 needs driver 580 or later)");
  if (index >= count) {
    throw Error(Code::kInvalidArgument, "device: got cuda:" + std::to_string(index) +
                                            ", want one of the " + std::to_string(count) +
                                            " visible GPUs");
  }
  Gpu gpu{};
  gpu.index = index;
  Check(cudaGetDeviceProperties(&gpu.properties, index), "reading the GPU's properties");
  if (gpu.properties.major < 8) {
    throw Error(Code::kFailedPrecondition,
                std::string(gpu.properties.name) + " is too old: want sm_80 or later");
  }
  CUcontext previous = CurrentContext();
  Check(cudaSetDevice(index), "opening the GPU");
  gpu.context = CurrentContext();
  cudaMemPoolProps where{};
  where.allocType = cudaMemAllocationTypePinned;
  where.location = {cudaMemLocationTypeDevice, index};
  const cudaError_t created = cudaMemPoolCreate(&gpu.pool, &where);
  const cudaError_t opened = cudaStreamCreateWithFlags(&gpu.beside, cudaStreamNonBlocking);
  ContextSetter()(previous);
  Check(created, "creating a memory pool");
  Check(opened, "creating a stream");
  // Freed memory stays in the pool until Trim, so that steps do not pay to map it again.
  uint64_t keep_all = UINT64_MAX;
  Check(cudaMemPoolSetAttribute(gpu.pool, cudaMemPoolAttrReleaseThreshold, &keep_all),
        "configuring the memory pool");
  return gpu;
}

}  // namespace

void Check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears a survivable error, which would otherwise fail the next launch.
  const auto message = std::string("CUDA failed ") + what + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(CodeOf(status), message);
}

void* DriverFunction(const char* name) {
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  if (function == nullptr) throw Error(Code::kInternal, std::string("the driver lacks ") + name);
  return function;
}

const Gpu& Gpu::Get(int index) {
  struct Registry {
    Mutex mutex;
    std::map<int, Gpu> gpus ABSL_GUARDED_BY(mutex);
  };
  static auto& opened = *new Registry;  // Leaked: blocks may be freed during exit.
  const MutexLock lock(opened.mutex);
  auto found = opened.gpus.find(index);
  if (found == opened.gpus.end()) found = opened.gpus.emplace(index, Open(index)).first;
  return found->second;
}

CurrentGpu::CurrentGpu(const Gpu& gpu) : set_(ContextSetter()), previous_(CurrentContext()) {
  set_(gpu.context);
}

// A thread that had no context keeps this one, as it would after any runtime call.
CurrentGpu::~CurrentGpu() {
  if (previous_ != nullptr) set_(previous_);
}

}  // namespace lossd::cuda
