#include "kernels/cuda/hopper/kernels.h"

#include <algorithm>

#include "kernels/arrays.h"
#include "kernels/communicator.h"
#include "kernels/cuda/hopper/epilogues.cuh"
#include "kernels/cuda/hopper/gemm.cuh"
#include "kernels/cuda/hopper/shifts.cuh"

namespace lossd::cuda::hopper {
namespace {

// At most this many partial sums per row; more runs balance a short batch better.
constexpr int kMaxRuns = 128;
// Hidden states that L2 can hold beside the weight tiles streaming through it. At twice
// this, an H100 reads twice as much from memory.
constexpr int64_t kResidentBytes = 16 << 20;

bool SuitsTma(const Matrix& matrix) {
  return matrix.dtype == DType::kBF16 && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
         matrix.stride % kPack == 0;
}

// Every box is 64 columns wide, which is one swizzled line.
CUtensorMap MapOf(const Matrix& matrix, uint32_t box_rows) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(DriverFunction("cuTensorMapEncodeTiled"));
  CUtensorMap map{};
  if (!matrix) return map;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols),
                              static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(matrix.stride) * 2};
  const cuuint32_t box[] = {kTileDepth, box_rows};
  const cuuint32_t steps[] = {1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(Code::kInternal, "cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

Maps MapsOf(const Matrix& hidden, const Matrix& weight, const Matrix& out) {
  return {MapOf(hidden, kTileRows), MapOf(weight, kTileCols / kCluster), MapOf(out, kStoreRows)};
}

Schedule ScheduleOf(const Matrix& hidden, const Matrix& weight, int64_t max_runs) {
  Schedule schedule{};
  schedule.bands = CeilDiv(hidden.rows, kBandRows);
  schedule.tiles = CeilDiv(weight.rows, kTileCols);
  schedule.run_length = CeilDiv(schedule.tiles, max_runs);
  schedule.runs = CeilDiv(schedule.tiles, schedule.run_length);
  const int64_t resident =
      std::clamp<int64_t>(kResidentBytes / (kBandRows * hidden.cols * 2), 4, 16);
  schedule.group = CeilDiv(schedule.bands, CeilDiv(schedule.bands, resident));
  schedule.depth_steps = CeilDiv(hidden.cols, kTileDepth);
  return schedule;
}

class HopperKernels : public FusedKernels {
 public:
  explicit HopperKernels(CudaBackend& backend) : backend_(backend) {}

  const char* name() const override { return "hopper"; }

  bool Accepts(const Matrix& hidden, const Matrix& weight) const override {
    return SuitsTma(hidden) && SuitsTma(weight) && weight.cols % kPack == 0;
  }

  int64_t ScratchPerRow(int64_t vocab) const override {
    return std::min<int64_t>(kMaxRuns, CeilDiv(vocab, kTileCols)) * sizeof(Partial) + sizeof(float);
  }

  void Score(const Matrix& hidden, const Matrix& weight, const LogitOptions& options,
             const int32_t* targets, RowStats* stats, const Matrix& kept,
             Communicator* communicator) override {
    Schedule schedule = ScheduleOf(hidden, weight, kMaxRuns);
    const Maps maps = MapsOf(hidden, weight, kept);
    const int rows = hidden.rows;
    const int cols = weight.rows;
    const DeviceArray<Partial> partials(backend_, hidden.rows * schedule.runs);
    const auto finish = [&](const Redo& redo) {
      const Parts runs{partials.data(), schedule.runs, schedule.runs, 1};
      if (communicator == nullptr) return LaunchOnRows(FinishRows, rows, runs, rows, stats, redo);
      const DeviceArray<Partial> own(backend_, rows);
      LaunchOnRows(MergeRuns, rows, runs, rows, options.first_token, own.data());
      const Buffer all =
          communicator->Gather(backend_, own.buffer(), hidden.rows * sizeof(Partial));
      const Parts ranks{static_cast<const Partial*>(all->data()), communicator->count(), 1, rows};
      LaunchOnRows(FinishRows, rows, ranks, rows, stats, redo);
    };
    if (!kept) {
      Launch(maps, schedule,
             ScoreEpilogue<false>{rows, cols, schedule.runs, options, targets, nullptr,
                                  partials.data()});
      return finish({});
    }

    const DeviceArray<float> shifts(backend_, rows);
    const DeviceArray<int32_t> lists(backend_, 2 * schedule.bands + 1);
    backend_.Zero(lists.data(), (2 * schedule.bands + 1) * sizeof(int32_t));
    const Redo redo{shifts.data(), lists.data(), lists.from(schedule.bands)};
    const ScoreEpilogue<true> epilogue{rows,    cols,          schedule.runs,  options,
                                       targets, shifts.data(), partials.data()};
    LaunchOnRows(ShiftToTargets, rows, hidden, weight, options, targets, shifts.data());
    if (communicator != nullptr) {
      const Buffer all =
          communicator->Gather(backend_, shifts.buffer(), hidden.rows * sizeof(float));
      backend_.SumRows({{all->data(), DType::kF32, communicator->count(), rows, rows},
                        communicator->count(),
                        {shifts.data(), DType::kF32, 1, rows, rows}});
    }
    Launch(maps, schedule, epilogue);
    finish(redo);
    // The list is nearly always empty, and an idle launch costs less than asking.
    schedule.chosen = redo.bands;
    Launch(maps, schedule, epilogue);
  }

  void Differentiate(const Matrix& hidden, const Matrix& weight, int first_col,
                     const LogitOptions& options, const Coefficients* coefficients,
                     const Matrix& out) override {
    Launch(MapsOf(hidden, weight, out), ScheduleOf(hidden, weight, weight.rows),
           GradientEpilogue{static_cast<int>(hidden.rows), first_col, options, coefficients});
  }

 private:
  template <class Kernel, class... Args>
  void LaunchOnRows(Kernel kernel, int64_t rows, const Args&... args) {
    kernel<<<CeilDiv(rows, kRowsPerBlock), kRowsPerBlock * kWarp, 0, backend_.stream()>>>(args...);
    Check(cudaGetLastError(), "launching a row kernel");
  }

  template <class Epilogue>
  void Launch(const Maps& maps, Schedule schedule, const Epilogue& epilogue) {
    if (counter_.data() == nullptr) {
      counter_ = DeviceArray<uint32_t>(backend_, 1);
      backend_.Zero(counter_.data(), sizeof(uint32_t));
    }
    schedule.counter = counter_.data();
    Check(cudaFuncSetAttribute(FusedGemm<Epilogue>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               sizeof(Shared)),
          "reserving shared memory");
    const int clusters = std::min(backend_.gpu().properties.multiProcessorCount / kCluster,
                                  schedule.bands * schedule.runs);
    FusedGemm<<<clusters * kCluster, kThreads, sizeof(Shared), backend_.stream()>>>(maps, schedule,
                                                                                    epilogue);
    Check(cudaGetLastError(), "launching the fused product");
  }

  CudaBackend& backend_;
  DeviceArray<uint32_t> counter_;
};

}  // namespace

std::unique_ptr<FusedKernels> MakeKernels(CudaBackend& backend) {
  return std::make_unique<HopperKernels>(backend);
}

}  // namespace lossd::cuda::hopper
