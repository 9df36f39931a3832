#include "server/engine/logit_sums.h"

namespace lossd {

namespace {

// Two levels keep the whole GPU busy.
Tensor ColumnSums(Backend& backend, const Matrix& matrix) {
  constexpr int64_t kGroup = 1024;
  const int64_t groups = CeilDiv(matrix.rows, kGroup);
  const Tensor partial = GroupSums(backend, matrix, kGroup, groups);
  return GroupSums(backend, partial.matrix(), groups, 1);
}

}  // namespace

std::vector<double> LogitSums(const Task& task, const TensorMap& inputs, const BoundModel& model) {
  Backend& backend = model.backend;
  const int64_t sequences = task.shape[0];
  const int64_t length = task.shape[1];
  if (sequences == 0) return {};
  const Tensor hidden = inputs.at(task.model.hidden).packed_rows
                            ? OnBackend(inputs, task.model.sums(), backend)
                            : GroupSums(backend, model.hidden, length, sequences);
  const Tensor columns = ColumnSums(backend, model.weight);
  const Tensor dots = Allocated(backend, {DType::kF32, {1, sequences}});
  backend.Multiply({columns.matrix(), false, hidden.matrix(), true, dots.matrix()});

  double bias = 0;
  if (const Matrix& row = model.options.bias) {
    const Matrix column{row.data, row.dtype, row.cols, 1, 1};
    bias = Convert<double>(OnHost(backend, ColumnSums(backend, column)))[0];
  }
  std::vector<double> sums = Convert<double>(OnHost(backend, dots));
  for (double& sum : sums) sum += length * bias;
  return sums;
}

}  // namespace lossd
