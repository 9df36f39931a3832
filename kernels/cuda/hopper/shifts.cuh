// The small kernels before and after a fused scoring GEMM. Most give a row to a warp.
//
// The kept matrix holds e^(z - shift). cuBLAS can only undo a scale that is constant along a row,
// and the row's maximum is not known until the GEMM ends. In bf16, the shift is the target's logit.
// The rare row that tops it by too much is done again with its maximum. fp16 lacks the range for
// that. There each tile has a shift of its own, and a second pass brings them to a common one.
#pragma once

#include "kernels/cuda/hopper/fragment.cuh"

namespace lossd::cuda::hopper {

inline constexpr int kRowsPerBlock = 8;

// e^40 leaves bf16 and fp32 twenty orders of magnitude for the sums and factors that follow.
inline constexpr float kLargestExcess = 40;

__device__ __forceinline__ int64_t RowOfWarp() {
  return int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarp;
}

__global__ void __launch_bounds__(kRowsPerBlock* kWarp)
    ShiftToTargets(Matrix hidden, Matrix weight, LogitOptions options, const int32_t* targets,
                   float* shifts) {
  const int64_t row = RowOfWarp();
  if (row >= hidden.rows) return;
  const int32_t target = targets[row];
  if (target < 0) {
    if (Lane() == 0) shifts[row] = 0;  // Another rank's is added to it.
    return;
  }
  float dot = 0;
  for (int col = Lane(); col < options.adapter.cols; col += kWarp) {
    dot += hidden[row].Get(weight.cols + col) * options.adapter[target].Get(col);
  }
#pragma unroll 4
  for (int first = Lane() * kPack; first < hidden.cols; first += kWarp * kPack) {
    const Pack a = Decode(Fetch<true>(hidden[row], first), DType::kBF16);
    Pack b = Decode(Fetch(weight[target], first), weight.dtype);
    if (weight.dtype != DType::kBF16) RoundPack(DType::kBF16, b);
#pragma unroll
    for (int i = 0; i < kPack; ++i) dot += a[i] * b[i];
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    dot += __shfl_xor_sync(kAllLanes, dot, distance);
  }
  float z[] = {ClampMasked(dot + options.bias[0].Get(target))};
  options.ForRow(row).transform.Apply(z);
  if (Lane() == 0) shifts[row] = z[0];
}

struct Redo {
  float* shifts;    // [rows], or null unless bf16 was kept
  int32_t* listed;  // [bands], zeros at first
  int32_t* bands;   // Schedule::chosen, zeros at first
};

// Sums over parts of each row: a GEMM's runs, or ranks.
struct Parts {
  const Partial* partials;
  int count;
  int64_t row_stride;
  int64_t part_stride;

  __device__ __forceinline__ Partial Merge(int64_t row) const {
    Partial all;
    for (int part = Lane(); part < count; part += kWarp) {
      all.Merge(partials[row * row_stride + part * part_stride]);
    }
    MergeLanes(all);
    return all;
  }
};

// A rank's sums, for the others.
__global__ void __launch_bounds__(kRowsPerBlock* kWarp)
    MergeRuns(Parts runs, int rows, int first_token, Partial* out) {
  const int64_t row = RowOfWarp();
  if (row >= rows) return;
  Partial own = runs.Merge(row);
  if (own.argmax != kNoColumn) own.argmax += first_token;
  if (Lane() == 0) out[row] = own;
}

__global__ void __launch_bounds__(kRowsPerBlock* kWarp)
    FinishRows(Parts parts, int rows, bool without_target, RowStats* stats, Redo redo) {
  const int64_t row = RowOfWarp();
  if (row >= rows) return;
  Partial all = parts.Merge(row);
  if (Lane() != 0) return;
  if (without_target) all.DropTarget();
  RowStats result = Finish(all);
  if (redo.shifts != nullptr) {
    // Either sign: the target may be excluded, and with huge logits the two roundings of its logit
    // can differ by that much.
    if (fabsf(result.top() - redo.shifts[row]) > kLargestExcess) {
      redo.shifts[row] = result.top();
      const int band = row / kBandRows;
      if (atomicExch(redo.listed + band, 1) == 0) redo.bands[1 + atomicAdd(redo.bands, 1)] = band;
    }
    result.kept_scale = expf(redo.shifts[row] - result.top());
  } else {
    result.kept_scale = 1 / (kHeadroom * result.top_prob);  // as UnifyShifts leaves it
  }
  stats[row] = result;
}

inline constexpr int kUnifyThreads = 256;

// Turns one part of an fp16 kept matrix into kHeadroom * p * slope. A block takes a row.
__global__ void __launch_bounds__(kUnifyThreads)
    UnifyShifts(Matrix part, int first_tile, const float* shifts, int tiles,
                const RowStats* stats) {
  constexpr int kInFlight = 4;
  constexpr int kStep = kUnifyThreads * kPack;
  const Row row{part[blockIdx.x].data, DType::kF16, static_cast<int>(part.cols)};
  const float top = stats[blockIdx.x].top();
  const float top_prob = stats[blockIdx.x].top_prob;
  shifts += int64_t{blockIdx.x} * tiles + first_tile;
  for (int base = threadIdx.x * kPack; base < row.cols; base += kInFlight * kStep) {
    RawPack raw[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) raw[k] = Fetch(row, base + k * kStep);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int first = base + k * kStep;
      if (first >= row.cols) break;
      const float factor = top_prob * FastExp(shifts[first / kTileCols] - top);
      Pack values = Decode(raw[k], DType::kF16);
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] *= factor;
      StorePack<false>(row, first, values);
    }
  }
}

}  // namespace lossd::cuda::hopper
