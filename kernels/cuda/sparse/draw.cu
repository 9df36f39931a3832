// A block draws from one row. It sums the chances of every segment of 64 entries, and reads again
// only the few segments that hold a pick.

#include <cub/block/block_scan.cuh>

#include "kernels/cuda/sparse/launch.h"
#include "kernels/cuda/sparse/rows.cuh"
#include "kernels/rows/team.h"

namespace lossd::cuda {
namespace {

// A segment is every 32nd pack of a warp's stretch, so that the warp's loads are contiguous.
constexpr int kSegmentPacks = kSegment / kPack;
constexpr int kRounds = 8;  // segments of one thread between two scans
constexpr int kRoundCols = kBlock * kSegment;

struct Ragged {
  static constexpr bool kWholePacks = false;
};

// Calls function(first column, shares) for each pack of this thread's segment in a round.
template <DType kType, class Function>
__device__ __forceinline__ void VisitSegment(Row row, int start, float scale, Function function) {
  row.dtype = kType;
  const int first = start + OwnWarp() * kWarp * kSegment + OwnLane() * kPack;
  RawPack raw[kSegmentPacks];
#pragma unroll
  for (int k = 0; k < kSegmentPacks; ++k) raw[k] = Fetch<true>(row, first + k * kWarp * kPack);
#pragma unroll
  for (int k = 0; k < kSegmentPacks; ++k) {
    Pack shares = Decode(raw[k], kType);
    FillTail<Ragged>(shares, first + k * kWarp * kPack, row.cols, 0);
#pragma unroll
    for (float& share : shares.values) share *= scale;
    function(first + k * kWarp * kPack, shares);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kBlock, kType == DType::kF32 ? 2 : 4) DrawRow(DrawPicks draw) {
  using Scan = cub::BlockScan<uint64_t, kBlock, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scanning;
  __shared__ uint32_t segments[kRounds][kBlock];
  const int64_t index = blockIdx.x;
  const Row row = draw.kept[index];
  const float scale = draw.Scale(index);
  uint64_t end = draw.Offset(index);

  for (int start = 0; start < row.cols; start += kRounds * kRoundCols) {
    const int rounds = min(kRounds, static_cast<int>(CeilDiv(row.cols - start, kRoundCols)));
    uint64_t own = 0;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      uint32_t chances = 0;
      VisitSegment<kType>(row, start + round * kRoundCols, scale, [&](int, const Pack& shares) {
#pragma unroll
        for (const float share : shares.values) chances += ChanceOf(share);
      });
      own += segments[round][threadIdx.x] = chances;
    }
    uint64_t position = 0;
    uint64_t all = 0;
    Scan(scanning).ExclusiveSum(own, position, all);
    position += end;
    end += all;

    // Each lane skips ahead to its own next segment, so that the warp's lanes walk together.
    for (int round = 0;; ++round) {
      while (round < rounds && !DrawPicks::Reaches(position, segments[round][threadIdx.x])) {
        position += segments[round++][threadIdx.x];
      }
      if (!__any_sync(kAllLanes, round < rounds)) break;
      if (round >= rounds) continue;
      VisitSegment<kType>(
          row, start + round * kRoundCols, scale,
          [&](int first, const Pack& shares) { draw.Walk(index, first, shares, position); });
    }
    __syncthreads();  // before `scanning` is used again
  }
  if (threadIdx.x == 0) draw.Finish(index, end);
}

__global__ void __launch_bounds__(kBlock) PackRows(PackPicks pack) {
  const int64_t row = OwnRow();
  if (row >= pack.rows) return;
  int64_t start = 0;
  for (int64_t before = OwnLane(); before < row; before += kWarp) start += pack.Count(before);
  start = WarpSum(start);
  const int32_t count = pack.Count(row);
  if (start + count > pack.capacity) return;
  for (int i = OwnLane(); i < count; i += kWarp) {
    pack.out[start + i] = pack.picks[row * pack.slots + i];
  }
}

}  // namespace

void Launch(CudaBackend& backend, const DrawPicks& draw) {
  if (draw.kept.rows == 0) return;
  const auto kernel = draw.kept.dtype == DType::kBF16  ? DrawRow<DType::kBF16>
                      : draw.kept.dtype == DType::kF16 ? DrawRow<DType::kF16>
                                                       : DrawRow<DType::kF32>;
  kernel<<<draw.kept.rows, kBlock, 0, backend.stream()>>>(draw);
  Check(cudaGetLastError(), "launching a draw");
}

void Launch(CudaBackend& backend, const PackPicks& pack) {
  if (pack.rows == 0) return;
  PackRows<<<CeilDiv(pack.rows, kWarps), kBlock, 0, backend.stream()>>>(pack);
  Check(cudaGetLastError(), "launching the packing of picks");
}

}  // namespace lossd::cuda
