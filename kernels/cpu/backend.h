// The CPU backend: oneDNN for GEMMs, OpenMP for rows. Calls finish before they return.
#pragma once

#include "kernels/backend.h"

namespace lossd::cpu {

// Caps the OpenMP threads of each thread that opens a backend from now on.
void LimitThreads(int64_t threads);

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(Allocator* allocator = nullptr);

  Device device() const override { return {}; }
  DeviceInfo info() const override;
  const DeviceProfile& profile() const override;
  const char* name() const override { return "onednn"; }
  bool Truncates(DType /*dtype*/) const override { return false; }
  bool MultipliesFp8() const override { return true; }

  Buffer Allocate(int64_t bytes) override;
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
  void Enqueue(HostTask task) override { task.Run(); }
  void Synchronize() override {}
  std::shared_ptr<const Event> Record() override;
  void WaitFor(const Event& /*event*/) override {}

  void RunGemm(const Gemm& gemm) override;
  void RunFp8Gemm(const Fp8Gemm& gemm) override;
  void SumRows(const RowSum& sum) override;
  Digest Hash(const void* data, int64_t bytes, int64_t first_word) override;

 private:
  void Dispatch(RowKernel kernel) override;
  void Dispatch(SparseKernel kernel) override;
  void Dispatch(SetKernel kernel) override;
  void Dispatch(Fp8Kernel kernel) override;

  Allocator* allocator_;
};

// Below this many elements, waking threads costs more than the work.
inline constexpr int64_t kParallelFrom = 1 << 15;

}  // namespace lossd::cpu
