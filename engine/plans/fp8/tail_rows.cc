#include "engine/plans/fp8/tail_rows.h"

namespace lossd {

TailRows::TailRows(const BoundModel& model, RowRange range, float fraction, int64_t slots,
                   bool for_hidden)
    : range_(range),
      fraction_(fraction),
      slots_(static_cast<int32_t>(slots)),
      picks_(model.backend, range.size() * slots),
      tallies_(model.backend, range.size()) {
  model.backend.Zero(tallies_.data(), range.size() * sizeof(RowTally));
  if (for_hidden) products_ = Scratch(model.backend, DType::kF32, range.size(), model.width());
}

void TailRows::Split(const BoundModel& model, const OperandScales& weight, const Matrix& tile,
                     const RowStats* stats, int64_t first_row, int64_t first_col,
                     const Fp8Matrix& tail) {
  const int64_t row = first_row - range_.begin;
  model.backend.Run(SplitTail{tile, stats, fraction_, static_cast<int32_t>(first_col),
                              model.options.first_token, first_row,
                              weight.noise().Cols(first_col, tile.cols), tail, slots_,
                              picks_.from(row * slots_), tallies_.from(row)});
}

void TailRows::Multiply(Backend& backend, const Fp8Matrix& tail, const Fp8Matrix& weight,
                        int64_t first_row, int64_t first_col) {
  backend.RunFp8Gemm(
      {tail, weight, products_.Rows(first_row - range_.begin, tail.rows), first_col > 0});
}

std::vector<RowTally> TailRows::Tallies(Backend& stream) const {
  std::vector<RowTally> tallies(range_.size());
  tallies_.Download(stream, tallies);
  return tallies;
}

}  // namespace lossd
