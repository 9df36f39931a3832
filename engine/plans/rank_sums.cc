#include "engine/plans/rank_sums.h"

namespace lossd {

void RankSum::Start(int64_t rows) {
  if (ranks_ == nullptr || rows <= started_) return;
  auto* first = static_cast<float*>(matrix_.At(started_ * matrix_.stride));
  ranks_->Sum(backend_, matrix_.buffer, {first, first + (rows - started_) * matrix_.stride});
  started_ = rows;
}

void RankSum::Finish() {
  Start(matrix_.rows);
  if (ranks_ != nullptr) ranks_->Join(backend_);
}

Scratch WholeRow(const BoundModel& model, const Matrix& part, int64_t vocab) {
  Scratch whole(model.backend, DType::kF32, 1, vocab);
  Clear(model.backend, whole);
  CopyRows(model.backend, whole.Cols(model.options.first_token, part.cols), part);
  RankSum(model.communicator, model.backend, whole).Finish();
  return whole;
}

Scratch AllTokens(const BoundModel& model, const Matrix& part, int64_t vocab) {
  Scratch whole(model.backend, DType::kF32, vocab, part.cols);
  Clear(model.backend, whole);
  CopyRows(model.backend, whole.Rows(model.options.first_token, part.rows), part);
  RankSum(model.communicator, model.backend, whole).Finish();
  return whole;
}

}  // namespace lossd
