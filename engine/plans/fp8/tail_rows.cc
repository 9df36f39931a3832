#include "engine/plans/fp8/tail_rows.h"

#include <algorithm>

namespace lossd {

TailRows::TailRows(Backend& backend, RowRange range, float fraction, int64_t slots)
    : range_(range),
      fraction_(fraction),
      slots_(static_cast<int32_t>(slots)),
      picks_(backend, range.size() * slots),
      counts_(backend, range.size()),
      tallies_(backend, range.size()) {
  backend.Zero(counts_.data(), range.size() * sizeof(int32_t));
  backend.Zero(tallies_.data(), range.size() * sizeof(RowTally));
}

void TailRows::Split(const BoundModel& model, const OperandScales& weight, const Matrix& tile,
                     const RowStats* stats, int64_t first_row, int64_t first_col,
                     const TailLayouts& out) {
  const int64_t row = first_row - range_.begin;
  model.backend.Run(
      SplitTail{tile, stats, fraction_, static_cast<int32_t>(first_col), model.options.first_token,
                first_row, weight.noise().Cols(first_col, tile.cols), out.by_row, out.by_token,
                slots_, picks_.from(row * slots_), counts_.from(row), tallies_.from(row)});
}

void TailRows::Multiply(const BoundModel& model, const Fp8Matrix& tail, const Fp8Matrix& weight,
                        int64_t first_row, int64_t first_col) {
  if (!products_) products_ = Scratch(model.backend, DType::kF16, range_.size(), model.width());
  model.backend.RunFp8Gemm({tail, weight, products_.Rows(first_row - range_.begin, tail.rows),
                            gemm_scale(), first_col > 0});
}

std::vector<int32_t> TailRows::Counts(Backend& stream) const {
  std::vector<int32_t> counts(range_.size());
  counts_.Download(stream, counts);
  return counts;
}

std::vector<RowTally> TailRows::Tallies(Backend& stream) const {
  std::vector<RowTally> tallies(range_.size());
  tallies_.Download(stream, tallies);
  return tallies;
}

void TailRows::FetchCounts(Backend& stream) {
  fetched_counts_ = std::make_shared<std::vector<int32_t>>(range_.size());
  // The task does nothing but own the place where the counts land.
  stream.Enqueue({.inputs = {{fetched_counts_->data(), counts_.data(), 4 * range_.size()}},
                  .work = [counts = fetched_counts_](auto /*outputs*/) {}});
  fetched_ = stream.Record();
}

Listed TailRows::List(Backend& backend, const ListedRow* rows, const std::vector<int32_t>& starts,
                      RowRange cols) const {
  const int64_t total = starts.back();
  Listed out{{backend, starts}, {backend, total}, {backend, total}, {backend, total}, {}};
  out.entries = {total, out.rows.data(), out.columns.data(), out.values.data()};
  backend.Run(ListPicks{range_.size(), rows, out.starts.data(), slots_, picks_.data(),
                        counts_.data(), static_cast<int32_t>(cols.begin),
                        static_cast<int32_t>(cols.end), out.entries});
  return out;
}

void TailRows::AddProducts(const BoundModel& model, const OperandScales& weight,
                           const Listed& exact, float unit, const float* factors, const Matrix& out,
                           const int32_t* out_rows) const {
  const Lines lines{range_.size(), exact.entries.count, exact.starts.data(), exact.columns.data(),
                    exact.values.data()};
  model.backend.Run(ProductWithTail{
      {lines, model.weight.stored, out, out_rows, nullptr, 1, model.weight.rounding()},
      {products_, gemm_scale(), weight.features(), unit, factors, tallies_.data(), {}}});
}

Scratch TailRows::SumOffTarget(const BoundModel& model, const OperandScales& weight) {
  const DeviceArray rows(model.backend,
                         std::vector(range_.size(), ListedRow{.target = -1, .factor = 1}));
  std::vector<int32_t> starts{0};
  fetched_->Wait();
  for (const int32_t count : *fetched_counts_)
    starts.push_back(starts.back() + std::min(count, slots_));
  Scratch sums(model.backend, DType::kF32, range_.size(), model.width());
  AddProducts(model, weight, List(model.backend, rows.data(), starts, {0, model.weight.rows}), 1,
              nullptr, sums, nullptr);
  products_ = {};
  return sums;
}

}  // namespace lossd
