// Entries' values, and the sums of squares that estimate their error.

#include "kernels/cuda/sparse/launch.h"
#include "kernels/cuda/sparse/rows.cuh"

namespace lossd::cuda {
namespace {

__global__ void __launch_bounds__(kBlock) WeighRows(WeighPicks weigh) {
  if (OwnRow() >= weigh.count) return;
  const PickedRow row = weigh.rows[OwnRow()];
  const Row x = weigh.hidden[row.source];
  const int ahead = row.entries() - row.count;
  if (ahead > 0 && OwnLane() == 0) weigh.Put(row, 0, row.k.target, row.k.entry);
  float variance = 0;
  for (int base = 0; base < row.count; base += kWarp) {
    const int index = base + OwnLane();
    const bool present = index < row.count;
    const Pick pick = present ? row.picks[index] : Pick{};
    float product = 0;
    for (unsigned lanes = __ballot_sync(kAllLanes, present && weigh.NeedsProduct(row, pick));
         lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const float dot = WarpDot(x, weigh.weight[__shfl_sync(kAllLanes, pick.column, lane)]);
      if (lane == OwnLane()) product = dot;
    }
    if (!present) continue;
    const float value = weigh.ValueOf(row, pick, product);
    weigh.Put(row, ahead + index, pick.column, value);
    variance += weigh.VarianceOf(pick, value);
  }
  const double sum = WarpSum(variance);
  const float square = WarpDot(x, x);
  if (OwnLane() != 0) return;
  atomicAdd(&weigh.variances->plain, sum);
  atomicAdd(&weigh.variances->by_hidden, sum * square);
}

__global__ void __launch_bounds__(kBlock) SquareRows(AddSquare add) {
  if (OwnRow() >= add.in.rows) return;
  const Row row = add.in[OwnRow()];
  const double square = WarpDot(row, row, 1 / add.unit);
  if (OwnLane() == 0) atomicAdd(add.square, square);
}

}  // namespace

void Launch(CudaBackend& backend, const WeighPicks& weigh) {
  if (weigh.count == 0) return;
  WeighRows<<<CeilDiv(weigh.count, kWarps), kBlock, 0, backend.stream()>>>(weigh);
  Check(cudaGetLastError(), "launching the weighing of picks");
}

void Launch(CudaBackend& backend, const AddSquare& add) {
  if (add.in.rows == 0) return;
  SquareRows<<<CeilDiv(add.in.rows, kWarps), kBlock, 0, backend.stream()>>>(add);
  Check(cudaGetLastError(), "launching a sum of squares");
}

}  // namespace lossd::cuda
