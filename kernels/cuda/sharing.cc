// Memory that the host or another process can reach.

#include <cstring>

#include "kernels/cuda/backend.h"

namespace lossd::cuda {
namespace {

// Not in stream order: whoever used it must have waited for that work.
class PlainBlock : public Block {
 public:
  PlainBlock(const Gpu& gpu, void* data, cudaError_t (*release)(void*))
      : gpu_(gpu), data_(data), release_(release) {}
  ~PlainBlock() override {
    const CurrentGpu current(gpu_);
    if (release_(data_) != cudaSuccess) cudaGetLastError();
  }
  void* data() const override { return data_; }

 private:
  const Gpu& gpu_;
  void* data_;
  cudaError_t (*release_)(void*);
};

}  // namespace

Buffer CudaBackend::AllocatePinned(int64_t bytes) {
  void* data = nullptr;
  Check(cudaMallocHost(&data, bytes), "pinning host memory");
  return std::make_shared<PlainBlock>(gpu_, data, cudaFreeHost);
}

std::shared_ptr<void> CudaBackend::Pin(void* host, int64_t bytes) {
  if (cudaHostRegister(host, bytes, cudaHostRegisterDefault) == cudaSuccess) {
    return std::make_shared<PlainBlock>(gpu_, host, cudaHostUnregister);
  }
  cudaGetLastError();  // Copies still work, through the driver's own buffers.
  return nullptr;
}

// A handle names a whole cudaMalloc block, so the memory cannot come from the pool.
Buffer CudaBackend::Export(int64_t bytes, std::string& handle) {
  void* data = nullptr;
  const std::string what = "allocating " + std::to_string(bytes) + " bytes";
  Check(cudaMalloc(&data, bytes), what.c_str());
  Buffer block = std::make_shared<PlainBlock>(gpu_, data, cudaFree);
  cudaIpcMemHandle_t exported{};
  Check(cudaIpcGetMemHandle(&exported, data), "exporting memory");
  handle.assign(exported.reserved, sizeof exported.reserved);
  return block;
}

Buffer CudaBackend::Import(const std::string& handle) {
  cudaIpcMemHandle_t exported{};
  if (handle.size() != sizeof exported.reserved) {
    throw Error(Code::kInvalidArgument, "handle: got another size, want a cudaIpcMemHandle_t");
  }
  std::memcpy(exported.reserved, handle.data(), handle.size());
  void* data = nullptr;
  Check(cudaIpcOpenMemHandle(&data, exported, cudaIpcMemLazyEnablePeerAccess),
        "opening the server's memory, which takes another process in the same container or PID "
        "namespace, and the same GPU or peer access");
  return std::make_shared<PlainBlock>(gpu_, data, cudaIpcCloseMemHandle);
}

}  // namespace lossd::cuda
