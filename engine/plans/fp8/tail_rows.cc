#include "engine/plans/fp8/tail_rows.h"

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

void TailRows::List(Backend& backend, const ListedRow* rows, const int32_t* starts, RowRange cols,
                    const Entries& out) const {
  backend.Run(ListPicks{range_.size(), rows, starts, slots_, picks_.data(), counts_.data(),
                        static_cast<int32_t>(cols.begin), static_cast<int32_t>(cols.end), out});
}

TailProduct TailRows::Product(const OperandScales& weight, float unit, const float* factors) const {
  return {products_, gemm_scale(), weight.features(), unit, factors, tallies_.data(), {}};
}

}  // namespace lossd
