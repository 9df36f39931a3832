#include "kernels/cpu/backend.h"

namespace lossd::cpu {

Digest CpuBackend::Hash(const void* data, int64_t bytes, int64_t first_word) {
  const int64_t words = CeilDiv(bytes, 8);
  Digest total;
#pragma omp parallel if (words >= kParallelFrom)
  {
    Digest part;
#pragma omp for schedule(static) nowait
    for (int64_t i = 0; i < words; ++i) part.Add(Digest::Word(data, bytes, i), first_word + i);
#pragma omp critical
    total.Merge(part);
  }
  return total;
}

}  // namespace lossd::cpu
