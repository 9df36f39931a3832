// A warp takes one dot product. Neighbouring warps have the same hidden state, which stays in L1,
// so the time is that of reading the weight's rows.

#include "kernels/cuda/sets/launch.h"
#include "kernels/cuda/sparse/rows.cuh"
#include "kernels/sets/members.h"

namespace lossd::cuda {
namespace {

// kUsual: both are bf16, in whole packs.
template <bool kUsual>
__global__ void __launch_bounds__(kBlock) MultiplyRows(const __grid_constant__ DotTokens dots) {
  constexpr int kInFlight = kUsual ? 4 : 1;
  constexpr int kStep = kWarp * kPack;
  const int64_t i = OwnRow();
  if (i >= dots.size) return;
  Row x = dots.HiddenOf(i);
  Row w = dots.RowOf(dots.weight, i);
  if (kUsual) x.dtype = w.dtype = DType::kBF16;
  Pack sums{};
  for (int base = OwnLane() * kPack; base < w.cols; base += kInFlight * kStep) {
    RawPack raw[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) raw[k] = Fetch<kUsual>(w, base + k * kStep);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const Pack a = Decode(Fetch<kUsual>(x, base + k * kStep), x.dtype);
      Pack b = Decode(raw[k], w.dtype);
      if (w.dtype != x.dtype) RoundPack(x.dtype, b);
#pragma unroll
      for (int j = 0; j < kPack; ++j) sums[j] += a[j] * b[j];
    }
  }
  float dot = 0;
  const Row adapter = dots.RowOf(dots.adapter, i);
  for (int col = OwnLane(); col < adapter.cols; col += kWarp) {
    dot += x.Get(w.cols + col) * adapter.Get(col);
  }
#pragma unroll
  for (const float sum : sums.values) dot += sum;
  dot = WarpSum(dot);
  if (OwnLane() == 0) dots.out[i] = dot;
}

}  // namespace

void Launch(CudaBackend& backend, const DotTokens& dots) {
  if (dots.size == 0) return;
  const bool usual =
      dots.hidden.InWholePacksOf(DType::kBF16) && dots.weight.InWholePacksOf(DType::kBF16);
  const auto kernel = usual ? MultiplyRows<true> : MultiplyRows<false>;
  kernel<<<CeilDiv(dots.size, kWarps), kBlock, 0, backend.stream()>>>(dots);
  Check(cudaGetLastError(), "launching dot products");
}

}  // namespace lossd::cuda
