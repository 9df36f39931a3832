#include "kernels/cuda/convert.h"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/runtime.h"

namespace lossd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // loads of each thread

// Over `count` groups of four numbers, so that both loads and stores are contiguous within a warp.
template <DType kType>
__global__ void __launch_bounds__(kThreads)
    Narrow(const float4* in, uint2* out, int64_t count, Term term) {
  const float scale = term.factor(0);
  const int64_t first = int64_t{blockIdx.x} * kThreads * kInFlight + threadIdx.x;
  float4 values[kInFlight];
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    if (first + k * kThreads < count) values[k] = __ldcs(in + first + k * kThreads);
  }
  // Adding 0 turns -0 into 0, as CombineRows does.
  const auto two = [scale](float low, float high) {
    low = fmaf(scale, low, 0);
    high = fmaf(scale, high, 0);
    return kType == DType::kBF16 ? TwoBf16(low, high) : TwoF16(low, high);
  };
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const float4& v = values[k];
    if (first + k * kThreads < count) out[first + k * kThreads] = {two(v.x, v.y), two(v.z, v.w)};
  }
}

}  // namespace

bool TryNarrow(const CombineRows& kernel, cudaStream_t stream) {
  constexpr int64_t kLeastElements = 1 << 16;
  const Term& term = kernel.first;
  const Matrix& out = kernel.out;
  const auto dense = [&](const Matrix& matrix, DType dtype) {
    return matrix && matrix.InWholePacksOf(dtype) && matrix.cols == out.cols &&
           matrix.stride == out.cols;
  };
  const bool plain = kernel.out_rows == nullptr && term.rows == nullptr && term.scales == nullptr &&
                     term.rounding == DType::kF32 && !kernel.second.source;
  const int64_t elements = kernel.count * out.cols;
  if (!plain || elements < kLeastElements || out.dtype == DType::kF32 || !dense(out, out.dtype) ||
      !dense(term.source, DType::kF32)) {
    return false;
  }
  auto* narrow = out.dtype == DType::kBF16 ? Narrow<DType::kBF16> : Narrow<DType::kF16>;
  narrow<<<CeilDiv(elements / 4, kThreads * kInFlight), kThreads, 0, stream>>>(
      static_cast<const float4*>(term.source.data), static_cast<uint2*>(out.data), elements / 4,
      term);
  Check(cudaGetLastError(), "launching a cast");
  return true;
}

}  // namespace lossd::cuda
