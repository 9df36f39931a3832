#include <cub/device/device_radix_sort.cuh>

#include "kernels/arrays.h"
#include "kernels/cuda/sets/launch.h"
#include "kernels/sets/members.h"

namespace lossd::cuda {

void Launch(CudaBackend& backend, const SortPairs& sort) {
  if (sort.size == 0) return;
  const DeviceArray<uint64_t> other_keys(backend, sort.size);
  const DeviceArray<int32_t> other_values(backend, sort.size);
  cub::DoubleBuffer<uint64_t> keys(sort.keys, other_keys.data());
  cub::DoubleBuffer<int32_t> values(sort.values, other_values.data());
  size_t bytes = 0;
  // With no scratch memory, it only says how much it needs.
  const auto run = [&](void* scratch) {
    Check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, static_cast<int>(sort.size),
                                          0, sort.bits, backend.stream()),
          "sorting ids");
  };
  run(nullptr);
  const Buffer scratch = backend.Allocate(bytes);
  run(scratch->data());
  if (keys.Current() != sort.keys) backend.Copy(sort.keys, keys.Current(), 8 * sort.size);
  if (values.Current() != sort.values) backend.Copy(sort.values, values.Current(), 4 * sort.size);
}

}  // namespace lossd::cuda
