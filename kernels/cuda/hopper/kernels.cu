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
constexpr int kMaxRuns = 200;
// Hidden states that L2 can hold beside the weight tiles streaming through it. At twice
// this, an H100 reads twice as much from memory.
constexpr int64_t kResidentBytes = 16 << 20;

bool SuitsTma(const Matrix& matrix) {
  return matrix.dtype != DType::kF32 && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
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
  const auto type = matrix.dtype == DType::kBF16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                                 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  const CUresult status =
      encode(&map, type, 2, matrix.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(Code::kInternal, "cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

Maps MapsOf(const Matrix& hidden, const Matrix& weight, const Matrix& adapter, const Kept& out) {
  const Matrix for_adapter = adapter ? hidden.Cols(weight.cols, adapter.cols) : Matrix();
  return {{MapOf(hidden.Cols(0, weight.cols), kTileRows), MapOf(for_adapter, kTileRows)},
          {MapOf(weight, kTileCols / kCluster), MapOf(adapter, kTileCols / kCluster)},
          {MapOf(out.first, kStoreRows), MapOf(out.second, kStoreRows)},
          out.second ? static_cast<int>(out.first.cols) : INT32_MAX};
}

// The runs depend on the vocabulary alone, so a row's sums do not depend on the batch.
Schedule ScheduleOf(const Matrix& hidden, const Matrix& weight, int64_t max_runs) {
  Schedule schedule{};
  schedule.bands = CeilDiv(hidden.rows, kBandRows);
  schedule.tiles = CeilDiv(weight.rows, kTileCols);
  schedule.run_length = CeilDiv(schedule.tiles, max_runs);
  schedule.runs = CeilDiv(schedule.tiles, schedule.run_length);
  const int64_t resident =
      std::clamp<int64_t>(kResidentBytes / (kBandRows * weight.cols * 2), 4, 16);
  schedule.group = CeilDiv(schedule.bands, CeilDiv(schedule.bands, resident));
  schedule.weight_steps = CeilDiv(weight.cols, kTileDepth);
  schedule.depth_steps = schedule.weight_steps + CeilDiv(hidden.cols - weight.cols, kTileDepth);
  return schedule;
}

class HopperKernels : public FusedKernels {
 public:
  explicit HopperKernels(CudaBackend& backend) : backend_(backend) {}

  const char* name() const override { return "hopper"; }

  bool Accepts(const Matrix& hidden, const CastMatrix& weight) const override {
    return SuitsTma(hidden) && (weight.casts() || SuitsTma(weight.stored)) &&
           weight.cols % kPack == 0;
  }

  int64_t ScratchPerRow(int64_t vocab) const override {
    const int64_t tiles = CeilDiv(vocab, kTileCols);
    return std::min<int64_t>(kMaxRuns, tiles) * sizeof(Partial) + tiles * sizeof(float);
  }

  int64_t KeptAlignment() const override { return kTileCols; }

  void Score(const Matrix& hidden, const CastMatrix& weight, const LogitOptions& options,
             const int32_t* targets, RowStats* stats, const Kept& kept, Communicator* communicator,
             const CandidateLists& candidates) override {
    const Schedule schedule = ScheduleOf(hidden, weight.stored, kMaxRuns);
    const Scoring job{
        hidden, weight,       options,    targets,  stats,
        kept,   communicator, candidates, schedule, {backend_, hidden.rows * schedule.runs}};
    const bool bf16 = hidden.dtype == DType::kBF16;
    if (kept) return bf16 ? KeepBf16(job) : KeepF16(job);
    bf16 ? Multiply<DType::kBF16, false>(job, nullptr) : Multiply<DType::kF16, false>(job, nullptr);
    Finish(job, {});
  }

  void Differentiate(const Matrix& hidden, const Matrix& weight, int first_col,
                     const LogitOptions& options, const Coefficients* coefficients,
                     const Matrix& out) override {
    const auto launch = [&]<DType kType, bool kByRow>(GradientEpilogue<kType, kByRow> epilogue) {
      epilogue = {static_cast<int>(hidden.rows), first_col, options, coefficients};
      Launch(MapsOf(hidden, weight, options.adapter, out), ScheduleOf(hidden, weight, weight.rows),
             epilogue);
    };
    const bool bf16 = hidden.dtype == DType::kBF16;
    if (options.temperatures != nullptr) {
      bf16 ? launch(GradientEpilogue<DType::kBF16, true>{})
           : launch(GradientEpilogue<DType::kF16, true>{});
    } else {
      bf16 ? launch(GradientEpilogue<DType::kBF16, false>{})
           : launch(GradientEpilogue<DType::kF16, false>{});
    }
  }

 private:
  // One call of Score.
  struct Scoring {
    const Matrix& hidden;
    const CastMatrix& weight;
    const LogitOptions& options;
    const int32_t* targets;
    RowStats* stats;
    const Kept& kept;
    Communicator* communicator;
    const CandidateLists& candidates;
    Schedule schedule;
    DeviceArray<Partial> partials;  // [rows, runs]
  };

  void KeepBf16(const Scoring& job) {
    const int rows = job.hidden.rows;
    const int bands = job.schedule.bands;
    const DeviceArray<float> shifts(backend_, rows);
    const DeviceArray<int32_t> lists(backend_, 2 * bands + 1);
    backend_.Zero(lists.data(), (2 * bands + 1) * sizeof(int32_t));
    const Redo redo{shifts.data(), lists.data(), lists.from(bands)};
    LaunchOnRows(ShiftToTargets, rows, job.hidden, job.weight.stored, job.options, job.targets,
                 shifts.data());
    if (Communicator* ranks = job.communicator) {
      const Buffer all = ranks->Gather(backend_, shifts.buffer(), job.hidden.rows * sizeof(float));
      backend_.SumRows({{all->data(), DType::kF32, ranks->count(), rows, rows},
                        ranks->count(),
                        {shifts.data(), DType::kF32, 1, rows, rows}});
    }
    Multiply<DType::kBF16, true>(job, shifts.data());
    Finish(job, redo);
    // The list is nearly always empty, and an idle launch costs less than asking.
    Multiply<DType::kBF16, true>(job, shifts.data(), redo.bands);
  }

  void KeepF16(const Scoring& job) {
    const int tiles = CeilDiv(job.kept.cols(), kTileCols);
    const DeviceArray<float> shifts(backend_, job.hidden.rows * tiles);
    Multiply<DType::kF16, true>(job, shifts.data());
    Finish(job, {});
    job.kept.ForEachPart([&](const Matrix& part, int64_t first_col) {
      UnifyShifts<<<part.rows, kUnifyThreads, 0, backend_.stream()>>>(
          part, first_col / kTileCols, shifts.data(), tiles, job.stats);
      Check(cudaGetLastError(), "launching a row kernel");
    });
  }

  template <DType kType, bool kKeep>
  void Multiply(const Scoring& job, float* shifts, const int32_t* chosen = nullptr) {
    if (job.options.temperatures != nullptr || job.options.excluded ||
        job.candidates.lists != nullptr) {
      return MultiplySlices<kType, kKeep, true>(job, shifts, chosen);
    }
    MultiplySlices<kType, kKeep, false>(job, shifts, chosen);
  }

  // One launch, or one for each slice of a weight that is cast in slices. With `chosen`, only the
  // kept columns of those bands.
  template <DType kType, bool kKeep, bool kByRow>
  void MultiplySlices(const Scoring& job, float* shifts, const int32_t* chosen) {
    const int vocab = job.weight.rows;
    const ScoreEpilogue<kType, kKeep, kByRow> epilogue{static_cast<int>(job.hidden.rows),
                                                       vocab,
                                                       static_cast<int>(job.kept.cols()),
                                                       job.schedule.runs,
                                                       job.options,
                                                       job.targets,
                                                       shifts,
                                                       job.partials.data(),
                                                       job.candidates};
    Schedule schedule = job.schedule;
    schedule.chosen = chosen;
    const int64_t run = schedule.run_length * kTileCols;
    const int64_t end =
        chosen != nullptr ? std::min<int64_t>(vocab, RoundUp(job.kept.cols(), run)) : vocab;
    const int64_t step =
        job.weight.sliced() ? std::max(job.weight.slice_rows() / run * run, run) : end;
    for (int64_t col = 0; col < end; col += step) {
      const Matrix slice = job.weight.Rows(col, std::min(step, end - col));
      schedule.first_run = col / run;
      schedule.runs = CeilDiv(slice.rows, run);
      Launch(MapsOf(job.hidden, slice, job.options.adapter.Rows(col, slice.rows), job.kept),
             schedule, epilogue);
    }
  }

  // From the runs' sums, and the other ranks', to each row's statistics.
  void Finish(const Scoring& job, const Redo& redo) {
    const int rows = job.hidden.rows;
    const Parts runs{job.partials.data(), job.schedule.runs, job.schedule.runs, 1};
    const bool without_target = static_cast<bool>(job.options.excluded);
    if (job.communicator == nullptr)
      return LaunchOnRows(FinishRows, rows, runs, rows, without_target, job.stats, redo);
    const DeviceArray<Partial> own(backend_, rows);
    LaunchOnRows(MergeRuns, rows, runs, rows, job.options.first_token, own.data());
    const Buffer all =
        job.communicator->Gather(backend_, own.buffer(), job.hidden.rows * sizeof(Partial));
    const Parts ranks{static_cast<const Partial*>(all->data()), job.communicator->count(), 1, rows};
    LaunchOnRows(FinishRows, rows, ranks, rows, without_target, job.stats, redo);
  }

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
    Check(cudaGetLastError(), "launching the fused GEMM");
  }

  CudaBackend& backend_;
  DeviceArray<uint32_t> counter_;
};

}  // namespace

std::unique_ptr<FusedKernels> MakeKernels(CudaBackend& backend) {
  return std::make_unique<HopperKernels>(backend);
}

}  // namespace lossd::cuda::hopper
