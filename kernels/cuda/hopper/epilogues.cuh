// What the fused GEMM does with each tile. See gemm.cuh for the calls.
#pragma once

#include "kernels/cuda/hopper/candidates.cuh"

namespace lossd::cuda::hopper {

// The temperatures of a thread's two rows. Without kByRow they are the constant 1.
template <bool kByRow>
struct Temperatures {
  float values[2] = {1, 1};

  __device__ __forceinline__ void Load(const LogitOptions& options, int row, int rows) {
    if (!kByRow || options.temperatures == nullptr) return;
    values[0] = options.temperatures[min(row, rows - 1)];
    values[1] = options.temperatures[min(row + 8, rows - 1)];
  }
  __device__ __forceinline__ void Apply(const LogitOptions& options, Fragment& z) const {
    if (!kByRow || options.temperatures == nullptr) return;
    z.Divide(0, values[0]);
    z.Divide(1, values[1]);
  }
  // The softcap's slope at entry i.
  __device__ __forceinline__ float Slope(const Transform& transform, const Fragment& z,
                                         int i) const {
    return transform.Slope(kByRow ? z.values[i] * values[Fragment::Half(i)] : z.values[i]);
  }
};

// In both epilogues, kByRow compiles in what differs from row to row: temperatures, excluded
// columns and candidates. The usual step has none of them, and pays nothing.

// Reduces each run of tiles to one Partial per row. With kKeep it also stores
// e^(z - shift) * slope in the first `kept_cols` columns, and 0 for the target. shifts.cuh says
// what the shift is. The sums use a running maximum instead, so they are right even where the
// stored values overflow.
template <DType kOperands, bool kKeep, bool kByRow>
struct ScoreEpilogue {
  static constexpr DType kType = kOperands;
  static constexpr bool kShiftsEachTile = kKeep && kType == DType::kF16;

  int rows;
  int cols;
  int kept_cols;
  int runs;
  LogitOptions options;
  const int32_t* targets;  // [rows]
  float* shifts;           // with kKeep: [rows] in bf16; [rows, kept tiles], out, in fp16
  Partial* partials;       // [rows, runs], out
  CandidateLists candidates;

  struct State {
    int row;
    int target[2];
    float shift[2];
    float floors[2];  // of candidates
    Partial sums[2];
    ColumnValues bias;
    Temperatures<kByRow> temperatures;
  };

  __device__ __forceinline__ bool collects() const {
    return kByRow && !kKeep && candidates.lists != nullptr;
  }

  __device__ __forceinline__ State Begin(int row) const {
    State state;
    state.row = row;
    state.temperatures.Load(options, row, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(row + 8 * half, rows - 1);
      state.target[half] = targets[own];
      state.shift[half] = kKeep && !kShiftsEachTile ? shifts[own] : 0;
      // No logit reaches a floor of NaN.
      state.floors[half] = collects() && own == row + 8 * half ? candidates.FloorOf(own) : NAN;
    }
    return state;
  }

  __device__ __forceinline__ void Prefetch(State& state, int first_col) const {
    if (options.bias) state.bias.Load(options.bias, first_col);
    if (kByRow && options.excluded && Lane() % 4 < 2) {
      PrefetchToL2(ExcludedOf(state, Lane() % 2).words + first_col / 32);
    }
  }

  __device__ __forceinline__ BitRows ExcludedOf(const State& state, int half) const {
    return options.excluded.From(min(state.row + 8 * half, rows - 1));
  }

  __device__ __forceinline__ void SumLogits(State& state, Fragment& z) const {
    float sums[2] = {};
    if (options.class_weights) {
      ColumnValues weights;
      weights.Load(options.class_weights, z.first_col);
      z.WithColumns(weights, [&](int i, float w) { sums[Fragment::Half(i)] += w * z.values[i]; });
    } else {
      // Columns past the end have product 0 and bias 0, so their logit is 0.
#pragma unroll
      for (int i = 0; i < kFragment; ++i) sums[Fragment::Half(i)] += z.values[i];
    }
    state.sums[0].logit_sum += sums[0];
    state.sums[1].logit_sum += sums[1];
  }

  __device__ __forceinline__ void RaiseMaxima(State& state, const Fragment& z) const {
    float lanes[4] = {kLowest, kLowest, kLowest, kLowest};  // independent chains
#pragma unroll
    for (int i = 0; i < kFragment; ++i) lanes[i % 4] = fmaxf(lanes[i % 4], z.values[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Partial& sums = state.sums[half];
      const float max = fmaxf(lanes[2 * half], lanes[2 * half + 1]);
      if (max > sums.max) sums.argmax = kNoColumn;
      if (max > sums.max && options.Tracks(max)) {
        int offset = 0;
#pragma unroll
        for (int i = kFragment - 1; i >= 0; --i) {
          if (Fragment::Half(i) == half && z.values[i] == max) offset = Fragment::Offset(i);
        }
        sums.argmax = z.thread_col() + offset;
      }
      sums.Raise(fmaxf(max, sums.max));
    }
  }

  __device__ __forceinline__ void Consume(State& state, Fragment& z, TileWriter& writer) const {
    z.ToLogits(options, state.bias);
    state.temperatures.Apply(options, z);
    if (options.extras) SumLogits(state, z);
    z.FillTail(cols, kMasked);
    TileCandidates own{};
    if (collects()) own.Reserve(z, state.floors, candidates, state.row);
    const float of_targets[] = {z.Exchange(0, state.target[0], kMasked),
                                z.Exchange(1, state.target[1], kMasked)};
    state.sums[0].target += of_targets[0];
    state.sums[1].target += of_targets[1];
    if (kByRow && options.excluded) {
      z.Replace(0, ExcludedOf(state, 0), kMasked);
      z.Replace(1, ExcludedOf(state, 1), kMasked);
    }
    RaiseMaxima(state, z);

    const auto add = [&](int i) { return state.sums[Fragment::Half(i)].Add(z.values[i]); };
    if (kKeep && z.first_col < kept_cols) {
      const float factors[] = {Factor(state, 0, z.first_col), Factor(state, 1, z.first_col)};
      const auto entry = [&](int i) { return add(i) * factors[Fragment::Half(i)]; };
      if (options.transform.capped()) {
        writer.Write<kType>(z.first_col, [&](int i) {
          return entry(i) * state.temperatures.Slope(options.transform, z, i);
        });
      } else {
        writer.Write<kType>(z.first_col, entry);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kFragment; ++i) add(i);
    }
    if (!collects()) return;
    z.Exchange(0, state.target[0], of_targets[0]);
    z.Exchange(1, state.target[1], of_targets[1]);
    own.Write(z, candidates, state.row, options.first_token, writer.buffers);
  }

  // Turns e^(z - this thread's running maximum) into what is stored. Warp-wide.
  __device__ __forceinline__ float Factor(const State& state, int half, int first_col) const {
    const float own = state.sums[half].max;
    if constexpr (!kShiftsEachTile) return FastExp(own - state.shift[half]);
    float shift = fmaxf(own, __shfl_xor_sync(kAllLanes, own, 1));
    shift = fmaxf(shift, __shfl_xor_sync(kAllLanes, shift, 2));
    const int64_t row = state.row + 8 * half;
    if (Lane() % 4 == 0 && row < rows) {
      shifts[row * CeilDiv(kept_cols, kTileCols) + first_col / kTileCols] = shift;
    }
    return kHeadroom * FastExp(own - shift);
  }

  __device__ __forceinline__ void End(State& state, int run) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      MergeLanes<4>(state.sums[half]);
      const int64_t row = state.row + 8 * half;
      if (Lane() % 4 == 0 && row < rows) partials[row * runs + run] = state.sums[half];
    }
  }
};

// Stores the gradient of the logits. See Coefficients.
template <DType kOperands, bool kByRow>
struct GradientEpilogue {
  static constexpr DType kType = kOperands;

  int rows;
  int first_col;  // of the weight's slice within the vocabulary
  LogitOptions options;
  const Coefficients* coefficients;  // [rows]

  struct State {
    Coefficients k[2];
    ColumnValues bias;
    Temperatures<kByRow> temperatures;
  };

  __device__ __forceinline__ State Begin(int row) const {
    State state;
    state.k[0] = coefficients[min(row, rows - 1)];
    state.k[1] = coefficients[min(row + 8, rows - 1)];
    state.temperatures.Load(options, row, rows);
    return state;
  }

  __device__ __forceinline__ void Prefetch(State& state, int col) const {
    if (options.bias) state.bias.Load(options.bias, col);
  }

  __device__ __forceinline__ void Consume(State& state, Fragment& z, TileWriter& writer) const {
    z.ToLogits(options, state.bias);
    state.temperatures.Apply(options, z);
    const auto unscaled = [&](int i, float class_weight) {
      const Coefficients& k = state.k[Fragment::Half(i)];
      const float d = z.values[i] - k.top;
      const float e = FastExp(d);
      return e * k.a + (e * d * k.b + k.c * class_weight);
    };
    const auto sloped = [&](int i, float class_weight) {
      z.values[i] = unscaled(i, class_weight) * state.temperatures.Slope(options.transform, z, i);
    };
    if (options.class_weights) {
      ColumnValues weights;
      weights.Load(options.class_weights, z.first_col);
      z.WithColumns(weights, sloped);
    } else if (options.transform.capped()) {
#pragma unroll
      for (int i = 0; i < kFragment; ++i) sloped(i, 1);
    } else {
#pragma unroll
      for (int i = 0; i < kFragment; ++i) z.values[i] = unscaled(i, 1);
    }
    z.Exchange(0, state.k[0].target - first_col, state.k[0].entry);
    z.Exchange(1, state.k[1].target - first_col, state.k[1].entry);
    writer.Write<kType>(z.first_col, [&](int i) { return z.values[i]; });
  }

  __device__ __forceinline__ void End(State& /*state*/, int /*run*/) const {}
};

}  // namespace lossd::cuda::hopper
