// The CUDA backend: cuBLASLt for GEMMs, and lossd's own kernels for the rest.
#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"

namespace lossd::cuda {

// Keeps its GPU current in the constructing thread for as long as it lives.
class CudaBackend : public Backend {
 public:
  explicit CudaBackend(const Placement& placement);
  ~CudaBackend() override;

  Device device() const override { return {gpu_.index}; }
  DeviceInfo info() const override;
  const DeviceProfile& profile() const override;
  const char* name() const override { return "cublas"; }
  bool Truncates(DType dtype) const override { return dtype != DType::kF32; }
  bool MultipliesFp8() const override {
    return 10 * gpu_.properties.major + gpu_.properties.minor >= 89;
  }
  FusedKernels* fused() override { return fused_.get(); }

  Buffer Allocate(int64_t bytes) override;
  Buffer AllocateInternal(int64_t bytes) override;
  void Trim() override;
  int64_t UsedBytes() const override;
  Buffer AllocatePinned(int64_t bytes) override;
  std::shared_ptr<void> Pin(void* host, int64_t bytes) override;
  Buffer Export(int64_t bytes, std::string& handle) override;
  Buffer Import(const std::string& handle) override;
  void Upload(void* to, const void* host, int64_t bytes) override;
  void Download(void* host, const void* from, int64_t bytes) override;
  void Copy(void* to, const void* from, int64_t bytes) override;
  void Zero(void* data, int64_t bytes) override;
  void Enqueue(HostTask task) override;
  void Synchronize() override;
  std::shared_ptr<const Event> Record() override;
  void WaitFor(const Event& event) override;

  void PushRange(const char* name) override;
  void PopRange() override;

  void RunGemm(const Gemm& gemm) override;
  void RunFp8Gemm(const Fp8Gemm& gemm) override;
  void SumRows(const RowSum& sum) override;
  void RunGemmAndSum(const Gemm& gemm, const RowSum& sum) override;
  Digest Hash(const void* data, int64_t bytes, int64_t first_word) override;

  const Gpu& gpu() const { return gpu_; }
  cudaStream_t stream() const { return stream_; }

 private:
  void Dispatch(RowKernel kernel) override;
  void Dispatch(SparseKernel kernel) override;
  void Dispatch(SetKernel kernel) override;
  void Dispatch(Fp8Kernel kernel) override;

  // On `sms` multiprocessors, or all for 0.
  void RunGemm(const Gemm& gemm, int32_t sms);

  const Gpu& gpu_;
  CurrentGpu current_;
  cudaStream_t stream_;
  Allocator* allocator_;
  std::unique_ptr<FusedKernels> fused_;
  Buffer blas_scratch_;  // taken by the first product
  Buffer slab_;
  int64_t slab_used_ = 0;
};

}  // namespace lossd::cuda
