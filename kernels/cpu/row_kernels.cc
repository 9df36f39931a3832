#include "kernels/cpu/backend.h"
#include "kernels/cpu/team.h"
#include "kernels/rows/all.h"

namespace lossd::cpu {
namespace {

template <class Kernel>
void Launch(const Kernel& kernel) {
  const int64_t rows = kernel.rows();
#pragma omp parallel for schedule(static) if (rows * kernel.width() >= kParallelFrom)
  for (int64_t row = 0; row < rows; ++row) {
    Team team;
    kernel(team, row);
  }
}

}  // namespace

void CpuBackend::Dispatch(RowKernel kernel) {
  std::visit([](const auto* chosen) { Launch(*chosen); }, kernel);
}

}  // namespace lossd::cpu
