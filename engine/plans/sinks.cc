#include "engine/plans/sinks.h"

#include <algorithm>
#include <numeric>

namespace lossd {

std::vector<int32_t> Sinks::HiddenRowsOf(const Selection& selection) const {
  std::vector<int32_t> rows = selection.rows;
  if (hidden_rows != nullptr) {
    for (int32_t& row : rows) row = (*hidden_rows)[row];
  }
  return rows;
}

void Clear(Backend& backend, const Sinks& sinks) {
  for (const Matrix& matrix : {sinks.hidden, sinks.weight, sinks.bias}) Clear(backend, matrix);
}

HiddenWriter::HiddenWriter(const BoundModel& model, const Selection& selection,
                           const Factors& factors, const Sinks& sinks)
    : model_(model), out_(sinks.hidden), on_final_(sinks.on_final) {
  if (!out_) return;
  if (!sinks.accumulate && selection.size() < out_.rows) Clear(model.backend, out_);
  std::vector<int32_t> rows = sinks.HiddenRowsOf(selection);
  rows_ = DeviceArray(model.backend, rows);
  if (on_final_) {
    lowest_ = std::move(rows);
    lowest_.push_back(out_.rows);
    std::partial_sum(lowest_.rbegin(), lowest_.rend(), lowest_.rbegin(),
                     [](int32_t a, int32_t b) { return std::min(a, b); });
  }
  scales_ = DeviceArray(model.backend, factors.hidden);
  targets_ = DeviceArray(model.backend, factors.targets);
  residuals_ = DeviceArray(model.backend, factors.residual);
}

void HiddenWriter::Write(int64_t first, const Matrix& sums) const {
  const Term residual = residuals_.data() == nullptr
                            ? Term{}
                            : Term{model_.weight, targets_.from(first), residuals_.from(first)};
  model_.backend.Run(CombineRows{
      sums.rows, out_, rows_.from(first), {sums, nullptr, scales_.from(first)}, residual});
  if (on_final_) on_final_(lowest_[first + sums.rows]);
}

}  // namespace lossd
