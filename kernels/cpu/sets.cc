#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/cpu/backend.h"
#include "kernels/cpu/team.h"
#include "kernels/sets/all.h"

namespace lossd::cpu {
namespace {

// An item takes about as long as so many elements of a row kernel.
[[maybe_unused]] constexpr int64_t kItemCost = 32;

template <class Kernel>
void Launch(const Kernel& kernel) {
#pragma omp parallel for schedule(static) if (kernel.count * kItemCost >= kParallelFrom)
  for (int64_t i = 0; i < kernel.count; ++i) kernel(i);
}

void Launch(const SortPairs& sort) {
  std::vector<std::pair<uint64_t, int32_t>> pairs(sort.size);
  for (int64_t i = 0; i < sort.size; ++i) pairs[i] = {sort.keys[i], sort.values[i]};
  std::sort(pairs.begin(), pairs.end());
  for (int64_t i = 0; i < sort.size; ++i) std::tie(sort.keys[i], sort.values[i]) = pairs[i];
}

// A sum for each lane of a pack, so that the loop is vectorised.
struct LaneSums {
  Pack lanes{};
  void Merge(const LaneSums& other) {
    for (int i = 0; i < kPack; ++i) lanes[i] += other.lanes[i];
  }
};

void Launch(const DotTokens& dots) {
  const DType rounding = dots.weight.dtype != dots.hidden.dtype ? dots.hidden.dtype : DType::kF32;
#pragma omp parallel for schedule(static) if (dots.size * dots.hidden.cols >= kParallelFrom)
  for (int64_t i = 0; i < dots.size; ++i) {
    const Row weight = dots.RowOf(dots.weight, i);
    const Row adapter = dots.RowOf(dots.adapter, i);
    const auto fold = [&](LaneSums& sums, int first, Pack& x, Pack& w) {
      RoundPack(rounding, w);
      Extend(w, first, weight.cols, adapter);
      for (int j = 0; j < kPack; ++j) sums.lanes[j] += x[j] * w[j];
    };
    const auto sums =
        Team::Reduce<LaneSums>(weight.cols + adapter.cols, dots.HiddenOf(i), weight, fold);
    dots.out[i] = 0;
    for (const float sum : sums.lanes.values) dots.out[i] += sum;
  }
}

void Launch(const SelectTop& select) {
#pragma omp parallel for schedule(static) if (select.rows * select.products.cols >= kParallelFrom)
  for (int64_t row = 0; row < select.rows; ++row) {
    const Transform transform = select.options.ForRow(row).transform;
    const int count = select.Count(row);
    std::vector<uint64_t> keys(std::max(count, select.k));
    for (int i = 0; i < count; ++i) keys[i] = select.KeyAt(row, i, transform);
    std::partial_sort(keys.begin(), keys.begin() + select.k, keys.end(), std::greater());
    std::transform(keys.begin(), keys.begin() + select.k, select.Out(row), Candidate::Of);
  }
}

}  // namespace

void CpuBackend::Dispatch(SetKernel kernel) {
  std::visit([](const auto* chosen) { Launch(*chosen); }, kernel);
}

}  // namespace lossd::cpu
