// A warp sums one stripe of one line. All lines take a stripe before the next begins, so that the
// source's stripe stays in L2. A frequent token's line is thousands of times longer than most, and
// is shared by a block's warps.

#include <algorithm>

#include "kernels/cuda/sparse/launch.h"
#include "kernels/cuda/sparse/rows.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/fp8/product.h"

namespace lossd::cuda {
namespace {

constexpr int kLanePacks = 2;
constexpr int kStripe = kLanePacks * kWarp * kPack;
constexpr int kLongLine = 256;  // entries
constexpr int kMostLines = 64;  // of one block

// kUsual: the source is bf16, in whole packs, and is not rounded.
template <bool kUsual>
struct StripeSums {
  static constexpr int kInFlight = kUsual ? 4 : 2;

  int first;  // this lane's column
  Pack packs[kLanePacks] = {};

  // Adds the entries from `begin` on, 32 out of every `step`.
  __device__ __forceinline__ void Gather(const SparseProduct& product, int64_t begin, int64_t end,
                                         int step) {
    const Lines& lines = product.lines;
    Matrix source = product.source;
    if (kUsual) source.dtype = DType::kBF16;
    for (int64_t base = begin; base < end; base += step) {
      const int count = min(end - base, int64_t{kWarp});
      const int32_t index = OwnLane() < count ? lines.indices[base + OwnLane()] : 0;
      const float value = OwnLane() < count ? lines.values[base + OwnLane()] : 0;
#pragma unroll 1
      for (int at = 0; at < count; at += kInFlight) {
        RawPack raw[kInFlight][kLanePacks];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          const int32_t from = __shfl_sync(kAllLanes, index, at + k);
          const Row row{source.At(from * source.stride), source.dtype,
                        at + k < count ? static_cast<int>(source.cols) : 0};
#pragma unroll
          for (int p = 0; p < kLanePacks; ++p) raw[k][p] = Fetch<kUsual>(row, Column(p));
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          const float factor = __shfl_sync(kAllLanes, value, at + k);
#pragma unroll
          for (int p = 0; p < kLanePacks; ++p) {
            Pack terms = Decode(raw[k][p], source.dtype);
            if (!kUsual) RoundPack(product.rounding, terms);
#pragma unroll
            for (int i = 0; i < kPack; ++i) packs[p][i] += factor * terms[i];
          }
        }
      }
    }
  }

  __device__ __forceinline__ void Add(const TailProduct& tail, int64_t line) {
    RawPack raw[kLanePacks];
#pragma unroll
    for (int p = 0; p < kLanePacks; ++p) raw[p] = Fetch(tail.gemm[line], Column(p));
#pragma unroll
    for (int p = 0; p < kLanePacks; ++p) {
      tail.AddTo<Team<kUsual>>(packs[p], line, Column(p), Decode(raw[p], tail.gemm.dtype));
    }
  }

  // Returns this lane's part of the squared norm.
  __device__ __forceinline__ float Store(const SparseProduct& product, int64_t line) const {
    const Row out = product.out[product.out_rows != nullptr ? product.out_rows[line] : line];
    const float scale = 1 / product.unit;
    float square = 0;
#pragma unroll
    for (int p = 0; p < kLanePacks; ++p) {
      if (Column(p) < out.cols) StorePack<false>(out, Column(p), packs[p]);
#pragma unroll
      for (const float sum : packs[p].values) square += (sum * scale) * (sum * scale);
    }
    return square;
  }

  __device__ __forceinline__ int Column(int pack) const { return first + pack * kWarp * kPack; }
};

// A block's lines lie `groups` apart, as frequent tokens tend to be neighbours.
template <bool kUsual, class Product>
__global__ void __launch_bounds__(kBlock, 3)
    SumLines(const __grid_constant__ Product product, int groups) {
  constexpr bool kHasTail = std::is_same_v<Product, ProductWithTail>;
  __shared__ int32_t begins[kMostLines];
  __shared__ int32_t ends[kMostLines];
  __shared__ float parts[kWarps][kLanePacks * kPack][kWarp];
  __shared__ float squares[kMostLines];
  __shared__ int next;
  const Lines& lines = product.lines;
  const int group = blockIdx.x % groups;
  const int first = blockIdx.x / groups * kStripe + OwnLane() * kPack;
  const int count = (static_cast<int>(lines.count) - group + groups - 1) / groups;
  const auto line_of = [&](int slot) { return group + int64_t{slot} * groups; };
  const auto is_long = [&](int slot) { return ends[slot] - begins[slot] > kLongLine; };
  const auto finish = [&](int slot, StripeSums<kUsual>& sums) {
    const float square = WarpSum(sums.Store(product, line_of(slot)));
    if (OwnLane() == 0) squares[slot] = square;
  };
  if (threadIdx.x < count) {
    begins[threadIdx.x] = lines.starts[line_of(threadIdx.x)];
    ends[threadIdx.x] = lines.starts[line_of(threadIdx.x) + 1];
  }
  if (threadIdx.x == 0) next = kWarps;

  if (__syncthreads_or(threadIdx.x < count && is_long(threadIdx.x))) {
    for (int slot = 0; slot < count; ++slot) {
      if (!is_long(slot)) continue;
      StripeSums<kUsual> sums{first};
      sums.Gather(product, int64_t{begins[slot]} + OwnWarp() * kWarp, ends[slot], kBlock);
#pragma unroll
      for (int i = 0; i < kLanePacks * kPack; ++i) {
        parts[OwnWarp()][i][OwnLane()] = sums.packs[i / kPack][i % kPack];
      }
      __syncthreads();
      if (OwnWarp() == 0) {
#pragma unroll 1
        for (int warp = 1; warp < kWarps; ++warp) {
#pragma unroll
          for (int i = 0; i < kLanePacks * kPack; ++i) {
            sums.packs[i / kPack][i % kPack] += parts[warp][i][OwnLane()];
          }
        }
        if constexpr (kHasTail) sums.Add(product.tail, line_of(slot));
        finish(slot, sums);
      }
      __syncthreads();
    }
  }

  // Which warp takes a line does not change its sum.
  for (int slot = OwnWarp(); slot < count;) {
    if (!is_long(slot)) {
      StripeSums<kUsual> sums{first};
      if constexpr (kHasTail) sums.Add(product.tail, line_of(slot));
      sums.Gather(product, begins[slot], ends[slot], kWarp);
      finish(slot, sums);
    }
    slot = __shfl_sync(kAllLanes, OwnLane() == 0 ? atomicAdd(&next, 1) : 0, 0);
  }

  if (product.square == nullptr) return;
  __syncthreads();
  if (OwnWarp() != 0) return;
  float square = 0;
  for (int slot = OwnLane(); slot < count; slot += kWarp) square += squares[slot];
  square = WarpSum(square);
  if (OwnLane() == 0) atomicAdd(product.square, static_cast<double>(square));
}

template <class Product>
void LaunchProduct(CudaBackend& backend, const Product& product) {
  const Lines& lines = product.lines;
  if (lines.count == 0) return;
  constexpr int64_t kBlockEntries = 2048;
  const int64_t each =
      std::clamp<int64_t>(kBlockEntries * lines.count / (lines.entries + 1), kWarps, kMostLines);
  const int groups = CeilDiv(lines.count, each);
  const bool usual = product.source.InWholePacksOf(DType::kBF16) && product.rounding == DType::kF32;
  const auto kernel = usual ? SumLines<true, Product> : SumLines<false, Product>;
  kernel<<<groups * CeilDiv(product.source.cols, kStripe), kBlock, 0, backend.stream()>>>(product,
                                                                                          groups);
  Check(cudaGetLastError(), "launching a sparse product");
}

}  // namespace

void Launch(CudaBackend& backend, const SparseProduct& product) { LaunchProduct(backend, product); }
void Launch(CudaBackend& backend, const ProductWithTail& product) {
  LaunchProduct(backend, product);
}

}  // namespace lossd::cuda
