// SplitTail, in squares of 128 by 128 entries, so that both layouts are written in whole 128-byte
// lines. A thread has 8 rows of one pack.
//
// A block takes every eighth square of a span of columns. Blocks that run together thus read and
// write neighbouring lines. Which sums a block forms depends on the columns alone, and a second
// kernel adds them in a fixed order.

#include "kernels/arrays.h"
#include "kernels/cuda/fp8/split.h"
#include "kernels/cuda/team.cuh"
#include "kernels/fp8/transpose.h"

namespace lossd::cuda {
namespace {

constexpr int kSide = 128;
constexpr int kAcross = kSide / kPack;  // threads, and as many down
constexpr int kThreads = kAcross * kAcross;
constexpr int kSpanBlocks = 8;
constexpr int kStep = kSpanBlocks * kSide;
constexpr int kSpan = 8 * kStep;

// A square's bytes, by column. Eight rows' place in a line is XORed with the line's pack, so that
// neither the writers nor the readers meet in a bank.
struct alignas(16) TransposedSquare {
  uint2 lines[kSide][kAcross];

  // `rows` are this thread's. All threads call both, with a barrier in between.
  __device__ __forceinline__ void Put(const uint64_t (&rows)[kPack]) {
    const int across = threadIdx.x % kAcross;
    const int down = threadIdx.x / kAcross;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto word = [&](int row) { return static_cast<uint32_t>(rows[row] >> 32 * half); };
      const SixteenBytes upper = Transposed(word(0), word(1), word(2), word(3));
      const SixteenBytes lower = Transposed(word(4), word(5), word(6), word(7));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        lines[across * kPack + 4 * half + i][down ^ across] = {upper.words[i], lower.words[i]};
      }
    }
  }

  __device__ __forceinline__ void Store(const Fp8Matrix& out, int left, int top) const {
    constexpr int kPieces = kSide / kFp8Alignment;
    const int piece = threadIdx.x % kPieces;
    const int row = top + piece * kFp8Alignment;
#pragma unroll
    for (int line = threadIdx.x / kPieces, k = 0; k < 4; ++k, line += kThreads / kPieces) {
      const int pack = line / kPack;
      const uint4 bytes = reinterpret_cast<const uint4*>(lines[line])[piece ^ pack / 2];
      if (left + line >= out.rows || row >= out.depth()) continue;
      out.At<uint4>(left + line, row) =
          pack % 2 == 0 ? bytes : uint4{bytes.z, bytes.w, bytes.x, bytes.y};
    }
  }
};

// `parts` is [rows, gridDim.z * kSpanBlocks].
template <DType kType>
__global__ void __launch_bounds__(kThreads, kType == DType::kF32 ? 1 : 2)
    SplitSquares(const __grid_constant__ SplitTail split, TailSums* parts) {
  __shared__ TransposedSquare squares[2];
  __shared__ float scales[kSide];
  const int rows = split.tile.rows;
  const int cols = split.tile.cols;
  const int top = blockIdx.y * kSide;
  const int own_top = top + threadIdx.x / kAcross * kPack;
  const int offset = threadIdx.x % kAcross * kPack;
  const int end = min(cols, static_cast<int>(blockIdx.z + 1) * kSpan);
  Matrix tile = split.tile;
  tile.dtype = kType;

  const auto prefetch = [&](int left) {
    constexpr int kLineCols = kType == DType::kF32 ? 32 : 64;
    const int row = top + threadIdx.x / 2;
#pragma unroll
    for (int col = threadIdx.x % 2 * kLineCols; col < kSide; col += 2 * kLineCols) {
      if (row >= rows || left + col >= end) continue;
      PrefetchToL2(tile.At(row * tile.stride + left + col));
    }
  };
  // The last pack of a row may reach into its padding.
  const auto decode = [&](const RawPack& raw, DType dtype, int first) {
    Pack pack = Decode(raw, dtype);
    FillTail<Team<false>>(pack, first, cols, 0);
    return pack;
  };

  const int begin = blockIdx.z * kSpan + blockIdx.x * kSide;
  prefetch(begin);
  if (threadIdx.x < kSide) {
    scales[threadIdx.x] = top + threadIdx.x < rows ? split.ScaleOf(top + threadIdx.x) : 0;
  }
  __syncthreads();

  TailSums sums[kPack];
#pragma unroll 1
  for (int left = begin, turn = 0; left < end; left += kStep, turn ^= 1) {
    const int first = left + offset;
    const RawPack raw_noise = Fetch<true>({split.noise.data, DType::kBF16, end}, first);
    RawPack raw[kPack];
    Matrix own = tile;
    own.data = tile.At(own_top * tile.stride);
#pragma unroll
    for (int k = 0; k < kPack; ++k, own.data = own.At(tile.stride)) {
      raw[k] = Fetch<true>({own.data, kType, own_top + k < rows ? end : 0}, first);
    }
    prefetch(left + kStep);
    const Pack noises = decode(raw_noise, DType::kBF16, first);
    uint64_t bytes[kPack];
#pragma unroll
    for (int k = 0; k < kPack; ++k) {
      const Pack values = decode(raw[k], kType, first);
      const int row = own_top + k;
      bytes[k] = split.Split(row, first, scales[row - top], values, noises, sums[k]);
    }
    if (split.tail && first < split.tail.depth()) {
      uint8_t* out = &split.tail.At<uint8_t>(own_top, first);
#pragma unroll
      for (int k = 0; k < kPack; ++k, out += split.tail.stride) {
        if (own_top + k < rows) *reinterpret_cast<uint64_t*>(out) = bytes[k];
      }
    }
    if (!split.transposed) continue;
    squares[turn].Put(bytes);
    __syncthreads();
    squares[turn].Store(split.transposed, left, top);
  }

#pragma unroll
  for (int k = 0; k < kPack; ++k) {
    MergeLanes<kAcross>(sums[k]);
    if (offset != 0 || own_top + k >= rows) continue;
    parts[(int64_t{own_top + k} * gridDim.z + blockIdx.z) * kSpanBlocks + blockIdx.x] = sums[k];
  }
}

// A warp takes a row.
__global__ void __launch_bounds__(kThreads)
    AddParts(const TailSums* parts, int count, int64_t rows, RowTally* tallies) {
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  if (row >= rows) return;
  TailSums sums;
  for (int part = threadIdx.x % kWarp; part < count; part += kWarp) {
    sums.Merge(parts[row * count + part]);
  }
  MergeLanes(sums);
  if (threadIdx.x % kWarp == 0) tallies[row].tail.Merge(sums);
}

}  // namespace

void Launch(CudaBackend& backend, const SplitTail& split) {
  const Matrix& tile = split.tile;
  if (tile.rows == 0 || tile.cols == 0) return;
  const dim3 grid(kSpanBlocks, CeilDiv(tile.rows, kSide), CeilDiv(tile.cols, kSpan));
  const int count = grid.x * grid.z;
  const DeviceArray<TailSums> parts(backend, tile.rows * count);
  const auto kernel = tile.dtype == DType::kBF16  ? SplitSquares<DType::kBF16>
                      : tile.dtype == DType::kF16 ? SplitSquares<DType::kF16>
                                                  : SplitSquares<DType::kF32>;
  kernel<<<grid, kThreads, 0, backend.stream()>>>(split, parts.data());
  AddParts<<<CeilDiv(tile.rows * kWarp, kThreads), kThreads, 0, backend.stream()>>>(
      parts.data(), count, tile.rows, split.tallies);
  Check(cudaGetLastError(), "launching the split of a tail");
}

}  // namespace lossd::cuda
