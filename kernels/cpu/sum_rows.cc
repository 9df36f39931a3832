#include <algorithm>
#include <array>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/team.h"

namespace lossd::cpu {

void CpuBackend::SumRows(const RowSum& sum) {
  constexpr int kStripe = 256;  // columns per task
  const int64_t stripes = CeilDiv(sum.in.cols, kStripe);
  const int64_t tasks = stripes * sum.out.rows;
#pragma omp parallel for schedule(static) if (sum.in.rows * sum.in.cols >= kParallelFrom)
  for (int64_t task = 0; task < tasks; ++task) {
    const int64_t group = task / stripes;
    const int64_t start = task % stripes * kStripe;
    const int64_t width = std::min<int64_t>(kStripe, sum.in.cols - start);
    const Matrix in = sum.in.Cols(start, width);
    std::array<double, kStripe> totals{};
    for (int64_t row = group * sum.group; row < std::min(in.rows, (group + 1) * sum.group); ++row) {
      const double weight = sum.weights != nullptr ? sum.weights[row] : 1;
      Team::Visit(width, in[row], Row{}, [&](int first, Pack& values, Pack& /*unused*/) {
        for (int i = 0; i < kPack; ++i) totals[first + i] += weight * values[i];
      });
    }
    const Row out = sum.out.Cols(start, width)[group];
    for (int col = 0; col < width; ++col) {
      out.Set(col, sum.scale * totals[col] + (sum.accumulate ? out.Get(col) : 0));
    }
  }
}

}  // namespace lossd::cpu
