// A block streams one row's keys past the k-th largest that it knows. Those above it join a buffer,
// which is sorted and cut back to k whenever it is nearly full. On a row in random order that
// happens only a few times.

#include <algorithm>
#include <bit>

#include "kernels/cuda/sets/launch.h"
#include "kernels/sets/top.h"

namespace lossd::cuda {
namespace {

constexpr int kInFlight = 4;

// A bitonic sort, largest first, of the first `count` keys. Zeros fill them up to `least` or more.
template <int kThreads>
__device__ void SortKeys(uint64_t* keys, int count, int least) {
  int size = 2;
  while (size < max(count, least)) size *= 2;
  for (int i = count + threadIdx.x; i < size; i += kThreads) keys[i] = 0;
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (gap - 1));
        const uint64_t a = keys[low];
        const uint64_t b = keys[low + gap];
        if ((a < b) == ((low & run) == 0)) {
          keys[low] = b;
          keys[low + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

// `capacity` is a power of two, and at least k + kThreads.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    SelectRows(const __grid_constant__ SelectTop select, int capacity) {
  extern __shared__ uint64_t keys[];
  __shared__ int next;  // the first free place in `keys`
  const int64_t row = blockIdx.x;
  const int total = select.Count(row);
  const Transform transform = select.options.ForRow(row).transform;
  if (threadIdx.x == 0) next = 0;
  __syncthreads();

  int count = 0;  // every thread's copy of `next`
  uint64_t least = 0;
  for (int base = 0; base < total; base += kInFlight * kThreads) {
    uint64_t loaded[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int i = base + j * kThreads + threadIdx.x;
      loaded[j] = i < total ? select.KeyAt(row, i, transform) : 0;
    }
#pragma unroll
    for (const uint64_t key : loaded) {
      if (key > least) keys[atomicAdd(&next, 1)] = key;
      count += __syncthreads_count(key > least);
      if (count + kThreads <= capacity) continue;
      SortKeys<kThreads>(keys, count, select.k);
      least = keys[select.k - 1];
      count = select.k;
      if (threadIdx.x == 0) next = count;
      __syncthreads();
    }
  }
  SortKeys<kThreads>(keys, count, select.k);
  Candidate* out = select.Out(row);
  for (int i = threadIdx.x; i < select.k; i += kThreads) out[i] = Candidate::Of(keys[i]);
}

template <int kThreads>
void LaunchWith(CudaBackend& backend, const SelectTop& select) {
  // Half as much again as k, so that each sort makes room for a good many keys.
  const int capacity = std::bit_ceil(static_cast<unsigned>(select.k * 3 / 2 + kThreads));
  SelectRows<kThreads>
      <<<select.rows, kThreads, capacity * sizeof(uint64_t), backend.stream()>>>(select, capacity);
  Check(cudaGetLastError(), "launching a selection of the largest logits");
}

}  // namespace

void Launch(CudaBackend& backend, const SelectTop& select) {
  if (select.rows == 0) return;
  // On a short row the sorts take most of the time, and a single warp's buffer is far smaller.
  const int64_t longest = select.products ? select.products.cols : select.parts * select.length;
  longest <= 8192 && select.k <= 128 ? LaunchWith<32>(backend, select)
                                     : LaunchWith<256>(backend, select);
}

}  // namespace lossd::cuda
