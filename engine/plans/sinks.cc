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
  for (const Matrix& matrix : {sinks.hidden, sinks.weight, sinks.small.bias, sinks.small.adapter}) {
    Clear(backend, matrix);
  }
}

HiddenWriter::HiddenWriter(const BoundModel& model, const Factors& factors)
    : model_(model),
      scales_(model.backend, factors.hidden),
      targets_(model.backend, factors.targets),
      residuals_(model.backend, factors.residual) {}

void HiddenWriter::Apply(int64_t first, const Matrix& sums, const Matrix& out) const {
  Combine(first, sums.rows, {sums}, out, nullptr);
}

void HiddenWriter::Bind(const Selection& selection, const Sinks& sinks) {
  out_ = sinks.hidden;
  on_final_ = sinks.on_final;
  if (!out_) return;
  if (!sinks.accumulate && selection.size() < out_.rows) Clear(model_.backend, out_);
  std::vector<int32_t> rows = sinks.HiddenRowsOf(selection);
  rows_ = DeviceArray(model_.backend, rows);
  if (!on_final_) return;
  lowest_ = std::move(rows);
  lowest_.push_back(out_.rows);
  std::partial_sum(lowest_.rbegin(), lowest_.rend(), lowest_.rbegin(),
                   [](int32_t a, int32_t b) { return std::min(a, b); });
}

void HiddenWriter::Write(int64_t first, const Matrix& sums) const {
  Write(first, sums.rows, sums, nullptr);
}

void HiddenWriter::Write(int64_t first, int64_t count, const Matrix& sums,
                         const int32_t* sources) const {
  Combine(first, count, {sums, sources}, out_, rows_.from(first));
  if (on_final_) on_final_(lowest_[first + count]);
}

void HiddenWriter::Place(int64_t first, const Matrix& rows) const {
  model_.backend.Run(CombineRows{rows.rows, out_, rows_.from(first), {rows}});
  if (on_final_) on_final_(lowest_[first + rows.rows]);
}

void HiddenWriter::Combine(int64_t first, int64_t count, Term sums, const Matrix& out,
                           const int32_t* rows) const {
  const CastMatrix& weight = model_.weight;
  sums.scales = scales_.from(first);
  // Over the columns from `col` on that `head` has.
  const auto combine = [&](int64_t col, const Matrix& head) {
    const Term residual = residuals_.data() == nullptr
                              ? Term{}
                              : Term{head, targets_.from(first), residuals_.from(first), 1,
                                     head.dtype != weight.dtype ? weight.dtype : DType::kF32};
    Term part = sums;
    part.source = sums.source.Cols(col, head.cols);
    model_.backend.Run(CombineRows{count, out.Cols(col, head.cols), rows, part, residual});
  };
  combine(0, weight.stored);
  if (model_.options.adapter) combine(weight.cols, model_.options.adapter);
}

}  // namespace lossd
