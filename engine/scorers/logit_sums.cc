#include "engine/scorers/logit_sums.h"

#include "engine/lookup.h"

namespace lossd {

namespace {

// Two levels keep the whole GPU busy.
Tensor ColumnSums(Backend& backend, const Matrix& matrix) {
  constexpr int64_t kGroup = 1024;
  const int64_t groups = CeilDiv(matrix.rows, kGroup);
  const Tensor partial = GroupSums(backend, matrix, kGroup, groups);
  return GroupSums(backend, MatrixOf(partial), groups, 1);
}

}  // namespace

Tensor SequenceSums(Backend& backend, const Task& task, const Matrix& hidden) {
  if (task.shape.size() == 2 && task.shape[0] == task.sequences()) {
    return GroupSums(backend, hidden, task.shape[1], task.sequences());
  }
  Tensor sums = Allocated(backend, {DType::kF32, {task.sequences(), hidden.cols}});
  if (sums.bytes() > 0) backend.Zero(sums.data, sums.bytes());
  for (int64_t sequence = 0; sequence < task.sequences(); ++sequence) {
    const int64_t first = task.sequence_offsets[sequence];
    const int64_t length = task.sequence_offsets[sequence + 1] - first;
    if (length == 0) continue;
    backend.SumRows({hidden.Rows(first, length), length, MatrixOf(sums).Rows(sequence, 1)});
  }
  return sums;
}

void EnqueueLogitSums(const Task& task, const TensorMap& inputs, const BoundModel& model,
                      Scores& scores, Pending& pending) {
  Backend& backend = model.backend;
  const int64_t sequences = task.sequences();
  if (sequences == 0) return;
  const Tensor hidden = inputs.at(task.model.hidden).packed_rows
                            ? OnBackend(inputs, task.model.sums(), backend)
                            : SequenceSums(backend, task, model.AllRows());
  Tensor columns;
  model.weight.ForEachSlice(0, model.weight.rows, [&](const Matrix& slice, int64_t first) {
    const Tensor sums = ColumnSums(backend, slice);
    if (first > 0) return AddTo(backend, columns, sums);
    columns = sums;
  });
  const Tensor dots = Allocated(backend, {DType::kF32, {1, sequences}});
  backend.RunGemm(
      {MatrixOf(columns), false, model.ForWeight(MatrixOf(hidden)), true, MatrixOf(dots)});
  if (model.options.adapter) {
    columns = ColumnSums(backend, model.options.adapter);
    backend.RunGemm({MatrixOf(columns), false, model.ForAdapter(MatrixOf(hidden)), true,
                     MatrixOf(dots), 1, true});
  }
  const auto fetch = [&](const Tensor& sums, std::span<float> to) {
    if (model.communicator != nullptr) {
      model.communicator->Sum(backend, sums.owner, {static_cast<float*>(sums.data), to.size()});
      model.communicator->Join(backend);
    }
    pending.Add(sums.owner, to);
  };
  scores.product_sums.resize(sequences);
  fetch(dots, scores.product_sums);
  if (const Matrix& row = model.options.bias) {
    const Matrix column{row.data, row.dtype, row.cols, 1, 1};
    fetch(ColumnSums(backend, column), {&scores.bias_sum, 1});
  }
}

}  // namespace lossd
