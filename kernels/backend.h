// Arithmetic and memory on one device. kernels/cpu and kernels/cuda implement it.
#pragma once

#include <memory>
#include <string>
#include <variant>

#include "kernels/digest.h"
#include "kernels/host_task.h"
#include "kernels/matrix.h"
#include "kernels/profile.h"
#include "lossd/memory.h"

namespace lossd {

// A kernel is a struct of its arguments. They are only named here, so that a file compiles just the
// kernels that it runs. The folders rows, sparse, sets and fp8 define them.
template <class Kernel>
struct Staged;
using RowKernel =
    std::variant<const struct CombineRows*, const struct ScoreLogits*, const struct RefineRows*,
                 const struct DifferentiateLogits*, const struct SetTargets*,
                 const struct SplitRows*, const struct FindLowBits*, const struct UnmaskTargets*,
                 const struct RescaleKept*, const struct CrossEntropyRows*,
                 const struct PairwiseRows*, const struct DistilRows*, const struct DistilTile*,
                 const struct SoftLabelRows*, const struct SoftLabelTile*,
                 const struct VariationRows*, const struct VariationGradient*,
                 const Staged<ScoreLogits>*, const Staged<RefineRows>*, const Staged<DistilRows>*,
                 const Staged<SoftLabelRows>*, const struct SumTail*, const struct OperandNoise*>;
using SparseKernel =
    std::variant<const struct DrawPicks*, const struct PackPicks*, const struct WeighPicks*,
                 const struct SortByColumn*, const struct SparseProduct*, const struct AddSquare*,
                 const struct ProductWithTail*>;
using SetKernel =
    std::variant<const struct CountSlots*, const struct ListSlots*, const struct SortPairs*,
                 const struct MergeSlots*, const struct MarkMembers*, const struct DotTokens*,
                 const struct GatherProducts*, const struct FinishSets*, const struct WeighMembers*,
                 const struct SetEntries*, const struct FindUpstream*, const struct SelectTop*,
                 const struct WriteTop*>;
using Fp8Kernel = std::variant<const struct MeasureFeatures*, const struct ChooseScales*,
                               const struct QuantiseTransposed*, const struct TransposeBytes*,
                               const struct SplitTail*, const struct ListPicks*>;

class FusedKernels;
struct Fp8Gemm;

// out = scale * op(a) * op(b), plus out itself with `accumulate`. Sums are fp32.
// a and b share a type. out has that type or fp32, and fp32 if it accumulates.
struct Gemm {
  Matrix a;
  bool transpose_a;
  Matrix b;
  bool transpose_b;
  Matrix out;
  float scale = 1;
  bool accumulate = false;
};

// out[g] = the sum of weights[r] * in[r] over the g-th run of `group` rows.
struct RowSum {
  Matrix in;
  int64_t group;
  Matrix out;                      // [ceil(in.rows / group), in.cols] fp32
  const float* weights = nullptr;  // null: ones
  float scale = 1;
  bool accumulate = false;
};

struct DeviceInfo {
  std::string model;
  int64_t memory_bytes;
};

// A point in a stream. Any thread may wait for it.
class Event {
 public:
  virtual ~Event() = default;
  virtual void Wait() const = 0;
  virtual bool Passed() const = 0;
};

// One stream of work, used by one thread at a time. Calls only enqueue unless they say otherwise,
// and the same calls give the same bits. Failures throw Error.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Device device() const = 0;
  virtual DeviceInfo info() const = 0;
  virtual const DeviceProfile& profile() const = 0;
  // The BLAS behind RunGemm.
  virtual const char* name() const = 0;
  // Whether GEMMs of this type round their running sums toward zero. See RefineRows.
  virtual bool Truncates(DType dtype) const = 0;
  // Whether RunFp8Gemm works, at any speed.
  virtual bool MultipliesFp8() const = 0;
  // Null if the device has none.
  virtual FusedKernels* fused() { return nullptr; }

  virtual Buffer Allocate(int64_t bytes) = 0;
  // For memory that is never handed to the host program, and so may be part of a larger block.
  virtual Buffer AllocateInternal(int64_t bytes) { return Allocate(bytes); }
  // Returns memory that is cached for reuse to the system. Waits.
  virtual void Trim() = 0;
  // On a GPU, by all processes. On the CPU, by this one.
  virtual int64_t UsedBytes() const = 0;

  // Host memory that Copy reaches at full speed.
  virtual Buffer AllocatePinned(int64_t bytes) = 0;
  // Makes whole pages as fast, where it can, for as long as the result lives.
  virtual std::shared_ptr<void> Pin(void* host, int64_t bytes) = 0;
  // Memory that another process can import with `handle`. GPUs only.
  virtual Buffer Export(int64_t bytes, std::string& handle) = 0;
  virtual Buffer Import(const std::string& handle) = 0;

  // `host` may be reused as soon as this returns.
  virtual void Upload(void* to, const void* host, int64_t bytes) = 0;
  // Waits.
  virtual void Download(void* host, const void* from, int64_t bytes) = 0;
  // Either side may be on the host, and must then be left alone until the copy has run.
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void Zero(void* data, int64_t bytes) = 0;
  virtual void Enqueue(HostTask task) = 0;
  virtual void Synchronize() = 0;
  // Behind all that has been enqueued so far.
  virtual std::shared_ptr<const Event> Record() = 0;
  // Holds back later work until another stream of this device has reached the event.
  virtual void WaitFor(const Event& event) = 0;

  // Names a stretch of calls for a profiler. Use ProfilerRange.
  virtual void PushRange(const char* /*name*/) {}
  virtual void PopRange() {}

  virtual void RunGemm(const Gemm& gemm) = 0;
  virtual void RunFp8Gemm(const Fp8Gemm& gemm) = 0;
  // A RowKernel, a SparseKernel, a SetKernel or an Fp8Kernel.
  template <class Kernel>
  void Run(const Kernel& kernel) {
    Dispatch(&kernel);
  }
  virtual void SumRows(const RowSum& sum) = 0;
  // Both, at once if the device gains by it. Neither may write what the other reads.
  virtual void RunGemmAndSum(const Gemm& gemm, const RowSum& sum) {
    RunGemm(gemm);
    SumRows(sum);
  }
  // Waits. `first_word` is the index of the first 8 bytes within what is being hashed.
  virtual Digest Hash(const void* data, int64_t bytes, int64_t first_word) = 0;

 private:
  virtual void Dispatch(RowKernel kernel) = 0;
  virtual void Dispatch(SparseKernel kernel) = 0;
  virtual void Dispatch(SetKernel kernel) = 0;
  virtual void Dispatch(Fp8Kernel kernel) = 0;
};

// On a GPU, an NVTX range for as long as this lives.
class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, const char* name) : backend_(backend) { backend.PushRange(name); }
  ProfilerRange(const ProfilerRange&) = delete;
  ~ProfilerRange() { backend_.PopRange(); }

 private:
  Backend& backend_;
};

// Cheap enough to call for every request. Loads the CUDA backend on first use.
std::unique_ptr<Backend> OpenBackend(const Placement& placement);

// A new stream that lasts as long as the process; null for the CPU.
void* CreateStream(Device device);

// Why no GPU can be used, or nothing if one can.
std::string CudaProblem();

// What the CUDA library exports, as `lossd_cuda_plugin`.
struct CudaPlugin {
  Backend* (*open)(const Placement&);  // the caller owns the result
  void* (*create_stream)(Device);
};

}  // namespace lossd
