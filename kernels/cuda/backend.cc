#include "kernels/cuda/backend.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <utility>

#include "kernels/cuda/hopper/kernels.h"
#include "kernels/cuda/hopper/profile.h"
#include "kernels/cuda/sparse/launch.h"

namespace lossd::cuda {
namespace {

constexpr int64_t kSlabBytes = 64 << 10;

class SlabPart : public Block {
 public:
  SlabPart(Buffer whole, int64_t offset) : whole_(std::move(whole)), offset_(offset) {}
  void* data() const override { return static_cast<char*>(whole_->data()) + offset_; }

 private:
  Buffer whole_;
  int64_t offset_;
};

class PoolBlock : public Block {
 public:
  PoolBlock(const Gpu& gpu, cudaStream_t stream, int64_t bytes) : gpu_(gpu), stream_(stream) {
    const std::string what = "allocating " + std::to_string(bytes) + " bytes";
    Check(cudaMallocFromPoolAsync(&data_, bytes, gpu.pool, stream), what.c_str());
  }
  ~PoolBlock() override {
    const CurrentGpu current(gpu_);
    cudaFreeAsync(data_, stream_);
  }
  void* data() const override { return data_; }

 private:
  const Gpu& gpu_;
  cudaStream_t stream_;
  void* data_ = nullptr;
};

class CudaEvent : public Event {
 public:
  CudaEvent(const Gpu& gpu, cudaStream_t stream) : gpu_(gpu) {
    cudaEvent_t event = nullptr;
    Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    event_.reset(event);
    Check(cudaEventRecord(event, stream), "recording an event");
  }
  ~CudaEvent() override {
    const CurrentGpu current(gpu_);
    event_.reset();
  }
  void Wait() const override {
    const CurrentGpu current(gpu_);
    Check(cudaEventSynchronize(event_.get()), "running a kernel");
  }
  bool Passed() const override {
    const CurrentGpu current(gpu_);
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status != cudaErrorNotReady) Check(status, "running a kernel");
    return status == cudaSuccess;
  }
  cudaEvent_t get() const { return event_.get(); }

 private:
  const Gpu& gpu_;
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
};

Backend* Open(const Placement& placement) { return new CudaBackend(placement); }

void* NewStream(Device device) {
  const CurrentGpu current(Gpu::Get(device.cuda_index));
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return stream;
}

}  // namespace

CudaBackend::CudaBackend(const Placement& placement)
    : gpu_(Gpu::Get(placement.device.cuda_index)),
      current_(gpu_),
      stream_(static_cast<cudaStream_t>(placement.stream)),
      allocator_(placement.allocator) {
  if (gpu_.properties.major == 9) fused_ = hopper::MakeKernels(*this);
}

CudaBackend::~CudaBackend() = default;

// Only an H100 has been measured, so its profile stands for every GPU.
const DeviceProfile& CudaBackend::profile() const { return hopper::kH100; }

DeviceInfo CudaBackend::info() const {
  return {gpu_.properties.name, static_cast<int64_t>(gpu_.properties.totalGlobalMem)};
}

Buffer CudaBackend::Allocate(int64_t bytes) {
  // A Matrix without an address counts as absent, and PyTorch gives an empty tensor none.
  bytes = std::max<int64_t>(bytes, 1);
  if (Buffer given = allocator_ != nullptr ? allocator_->Allocate(bytes) : nullptr) return given;
  return std::make_shared<PoolBlock>(gpu_, stream_, bytes);
}

// A pass has a dozen small arrays, and a host program's allocator takes longer than their upload.
Buffer CudaBackend::AllocateInternal(int64_t bytes) {
  if (allocator_ == nullptr || bytes > kSlabBytes / 8) return Allocate(bytes);
  if (!slab_ || slab_used_ + bytes > kSlabBytes) {
    slab_ = Allocate(kSlabBytes);
    slab_used_ = 0;
  }
  return std::make_shared<SlabPart>(slab_,
                                    std::exchange(slab_used_, RoundUp(slab_used_ + bytes, 256)));
}

void CudaBackend::Trim() {
  Check(cudaDeviceSynchronize(), "waiting for the GPU");  // Frees on any stream must have landed.
  Check(cudaMemPoolTrimTo(gpu_.pool, 0), "trimming the memory pool");
}

int64_t CudaBackend::UsedBytes() const {
  size_t free = 0;
  size_t total = 0;
  Check(cudaMemGetInfo(&free, &total), "reading the GPU's memory");
  return total - free;
}

std::shared_ptr<const Event> CudaBackend::Record() {
  return std::make_shared<CudaEvent>(gpu_, stream_);
}

void CudaBackend::WaitFor(const Event& event) {
  Check(cudaStreamWaitEvent(stream_, static_cast<const CudaEvent&>(event).get()),
        "joining a stream");
}

void CudaBackend::Copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copying");
}

void CudaBackend::Upload(void* to, const void* host, int64_t bytes) {
  if (bytes == 0) return;
  Check(cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, stream_), "copying to the GPU");
  // The driver has staged pageable memory by now, but reads pinned memory only in stream order.
  cudaPointerAttributes source{};
  Check(cudaPointerGetAttributes(&source, host), "looking up host memory");
  if (source.type != cudaMemoryTypeUnregistered) Synchronize();
}

void CudaBackend::Download(void* host, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  Check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, stream_), "copying to the host");
  Synchronize();
}

void CudaBackend::Zero(void* data, int64_t bytes) {
  if (bytes > 0) Check(cudaMemsetAsync(data, 0, bytes, stream_), "clearing memory");
}

void CudaBackend::Dispatch(SparseKernel kernel) {
  std::visit([this](const auto* chosen) { Launch(*this, *chosen); }, kernel);
}

void CudaBackend::PushRange(const char* name) { nvtxRangePushA(name); }
void CudaBackend::PopRange() { nvtxRangePop(); }

void CudaBackend::Synchronize() { Check(cudaStreamSynchronize(stream_), "running a kernel"); }

}  // namespace lossd::cuda

extern "C" __attribute__((visibility("default")))
const lossd::CudaPlugin lossd_cuda_plugin = {lossd::cuda::Open, lossd::cuda::NewStream};
