#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/arrays.h"
#include "kernels/cuda/sparse/launch.h"

namespace lossd::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) FindStarts(const uint32_t* sorted, Lines lines) {
  const int64_t line = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (line > lines.count) return;
  int64_t low = 0;
  for (int64_t high = lines.entries; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (sorted[middle] < line) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  lines.starts[line] = low;
}

}  // namespace

void Launch(CudaBackend& backend, const SortByColumn& sort) {
  const DeviceArray<uint32_t> sorted(backend, sort.in.count);
  size_t bytes = 0;
  // With no scratch memory, it only says how much it needs.
  const auto carry = [&](void* scratch, const void* from, void* to) {
    Check(cub::DeviceRadixSort::SortPairs(
              scratch, bytes, reinterpret_cast<const uint32_t*>(sort.in.columns), sorted.data(),
              static_cast<const uint32_t*>(from), static_cast<uint32_t*>(to),
              static_cast<int>(sort.in.count), 0,
              std::bit_width(static_cast<uint64_t>(sort.out.count)), backend.stream()),
          "sorting entries");
  };
  if (sort.in.count > 0) {
    carry(nullptr, nullptr, nullptr);
    const Buffer scratch = backend.Allocate(bytes);
    // The sort is stable, so both arrays end in one order.
    carry(scratch->data(), sort.in.rows, sort.out.indices);
    carry(scratch->data(), sort.in.values, sort.out.values);
  }
  FindStarts<<<CeilDiv(sort.out.count + 1, kThreads), kThreads, 0, backend.stream()>>>(
      sorted.data(), sort.out);
  Check(cudaGetLastError(), "launching a search of entries");
}

}  // namespace lossd::cuda
