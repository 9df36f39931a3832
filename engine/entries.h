// The gradient of the logits as a list of entries, from which either side of a network can form the
// weight's.
#pragma once

#include <string>

#include "kernels/arrays.h"
#include "kernels/sparse/kernels.h"

namespace lossd {

// The three tensors that stand for the gradient of `weight`. service.proto describes them.
struct EntryNames {
  explicit EntryNames(const std::string& weight)
      : rows(weight + ".rows"), tokens(weight + ".tokens"), values(weight + ".values") {}

  std::string rows;
  std::string tokens;
  std::string values;
};

inline constexpr int64_t kEntryBytes = 12;

// Entries, sorted into a line for each column.
class Columns : public Lines {
 public:
  Columns(Backend& backend, const Entries& in, int64_t columns)
      : Lines{columns, in.count, nullptr, nullptr, nullptr},
        starts_(backend, columns + 1),
        indices_(backend, in.count),
        values_(backend, in.count) {
    starts = starts_.data();
    indices = indices_.data();
    values = values_.data();
    backend.Run(SortByColumn{in, *this});
  }

 private:
  DeviceArray<int32_t> starts_;
  DeviceArray<int32_t> indices_;
  DeviceArray<float> values_;
};

// Each line's sum, into `out`, which is [1, lines] fp32. The others are as in SparseProduct.
inline void SumLines(Backend& backend, const Lines& lines, const Matrix& out,
                     double* square = nullptr, float unit = 1) {
  const DeviceArray one(backend, std::vector{1.0f});
  const Matrix ones{one.data(), DType::kF32, INT32_MAX, 1, 0};
  backend.Run(SparseProduct{
      lines, ones, {out.data, DType::kF32, lines.count, 1, 1}, nullptr, square, unit});
}

}  // namespace lossd
