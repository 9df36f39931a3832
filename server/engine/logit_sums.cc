#include "server/engine/logit_sums.h"

#include <numeric>

namespace lossd {

std::vector<double> LogitSums(const Task& task, const TensorMap& inputs, const BoundModel& model) {
  Backend& backend = model.backend;
  const int64_t sequences = task.shape[0];
  const int64_t length = task.shape[1];
  const auto [vocab, width] = std::pair(model.weight.rows, model.weight.cols);

  // Two levels keep the whole GPU busy.
  constexpr int64_t kGroup = 1024;
  const int64_t groups = CeilDiv(vocab, kGroup);
  const Tensor partial = GroupSums(backend, model.weight, kGroup, groups);
  const Tensor columns = GroupSums(backend, partial.matrix(), groups, 1);
  const Tensor hidden = inputs.at(task.model.hidden).packed_rows
                            ? inputs.at(task.model.sums())
                            : GroupSums(backend, model.hidden, length, sequences);

  double bias = 0;
  if (model.options.bias) {
    const Tensor values =
        OnHost(backend, {DType::kF32, {vocab}, model.options.bias.data, backend.device()});
    bias = std::accumulate(values.values<float>().begin(), values.values<float>().end(), 0.0);
  }
  const std::vector<double> w = Convert<double>(OnHost(backend, columns));
  const std::vector<double> x = Convert<double>(OnHost(backend, hidden));
  std::vector<double> sums(sequences);
  for (int64_t i = 0; i < sequences; ++i) {
    sums[i] = std::inner_product(w.begin(), w.end(), x.begin() + i * width, length * bias);
  }
  return sums;
}

}  // namespace lossd
