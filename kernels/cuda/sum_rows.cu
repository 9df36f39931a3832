#include "kernels/cuda/backend.h"
#include "kernels/cuda/packs.cuh"

namespace lossd::cuda {
namespace {

// A block sums a stripe of 64 columns: narrow, so that a vocabulary slice still fills the GPU.
constexpr int kStripePacks = 8;
constexpr int kStripe = kStripePacks * kPack;
constexpr int kRowLanes = 64;
constexpr int kInFlight = 4;

__global__ void __launch_bounds__(kStripePacks* kRowLanes) SumStripe(RowSum sum, int stripes) {
  const int64_t group = blockIdx.x / stripes;
  const int start = blockIdx.x % stripes * kStripe;
  const int first = start + threadIdx.x * kPack;
  const int64_t end = min(sum.in.rows, (group + 1) * sum.group);
  Pack totals{};
  for (int64_t base = group * sum.group + threadIdx.y; base < end; base += kInFlight * kRowLanes) {
    RawPack raw[kInFlight];
    float weights[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int64_t row = base + k * kRowLanes;
      if (row < end) raw[k] = Fetch(sum.in[row], first);
      weights[k] = row < end && sum.weights != nullptr ? sum.weights[row] : 1;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const Pack values = Decode(raw[k], sum.in.dtype);
#pragma unroll
      for (int i = 0; i < kPack; ++i) totals[i] += weights[k] * values[i];
    }
  }

  __shared__ float parts[kRowLanes][kStripe + 1];
#pragma unroll
  for (int i = 0; i < kPack; ++i) parts[threadIdx.y][threadIdx.x * kPack + i] = totals[i];
  __syncthreads();
  const int col = threadIdx.y * kStripePacks + threadIdx.x;
  if (col >= kStripe) return;
  float total = 0;
  for (int lane = 0; lane < kRowLanes; ++lane) total += parts[lane][col];
  const Row out = sum.out[group];
  out.Set(start + col, sum.scale * total + (sum.accumulate ? out.Get(start + col) : 0));
}

// Lets a product that starts at the same moment take its multiprocessors first.
__global__ void Pause() { __nanosleep(20'000); }

// The multiprocessors that read the matrix in about the time that the others multiply it. Beside a
// wider product than this, the sum is too short to be worth any.
int SpareFor(const Gemm& gemm, const cudaDeviceProp& gpu) {
  constexpr int64_t kLeastElements = 1 << 28;
  constexpr int64_t kWidest = 1536;
  const Matrix& a = gemm.a;
  const bool pays =
      a.dtype != DType::kF32 && a.rows * a.cols >= kLeastElements && gemm.out.cols <= kWidest;
  return pays ? gpu.multiProcessorCount / 24 * 4 : 0;
}

}  // namespace

// The sum is bound by memory and the product by arithmetic.
void CudaBackend::RunGemmAndSum(const Gemm& gemm, const RowSum& sum) {
  const int spare = SpareFor(gemm, gpu_.properties);
  if (spare == 0) return Backend::RunGemmAndSum(gemm, sum);
  CudaBackend side({device(), gpu_.beside});
  const auto before = Record();
  RunGemm(gemm, gpu_.properties.multiProcessorCount - spare);
  side.WaitFor(*before);
  Pause<<<1, 1, 0, side.stream()>>>();
  side.SumRows(sum);
  WaitFor(*side.Record());
}

void CudaBackend::SumRows(const RowSum& sum) {
  const int stripes = CeilDiv(sum.in.cols, kStripe);
  if (stripes * sum.out.rows == 0) return;
  SumStripe<<<stripes * sum.out.rows, dim3(kStripePacks, kRowLanes), 0, stream_>>>(sum, stripes);
  Check(cudaGetLastError(), "launching a sum of rows");
}

}  // namespace lossd::cuda
