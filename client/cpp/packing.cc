#include "client/cpp/packing.h"

#include "base/fail.h"
#include "engine/scorers/logit_sums.h"
#include "kernels/rows/combine.h"

namespace lossd {

void PackInputs(const Task& task, const std::vector<int32_t>& live, Backend& backend,
                TensorMap& inputs) {
  const int64_t rows = std::ssize(live);
  if (task.model.weight.empty() || rows == Elements(task.shape)) return;
  if (const Tensor& hidden = inputs.at(task.model.hidden); task.logit_sums && !hidden.packed_rows) {
    inputs[task.model.sums()] = SequenceSums(backend, task, MatrixOf(hidden));
  }
  for (const Model* model : task.models()) {
    inputs.at(model->hidden) = Packed(inputs.at(model->hidden), live, backend);
  }
}

Tensor Packed(const Tensor& hidden, const std::vector<int32_t>& live, Backend& backend) {
  if (hidden.packed_rows || hidden.rows() == std::ssize(live)) return hidden;
  Tensor packed = hidden;
  packed.packed_rows = std::ssize(live);
  packed = Allocated(backend, packed);
  const DeviceArray index(backend, live);
  backend.Run(
      CombineRows{packed.rows(), MatrixOf(packed), nullptr, {MatrixOf(hidden), index.data()}});
  return packed;
}

Tensor Unpacked(const Tensor& packed, const std::vector<int32_t>& live, Backend& backend) {
  if (packed.rows() != std::ssize(live)) {
    Fail(Code::kInternal, "the server sent {} rows of a gradient, not {}", packed.rows(),
         live.size());
  }
  Tensor whole = Allocated(backend, {packed.dtype, packed.shape});
  backend.Zero(whole.data, whole.bytes());
  const DeviceArray index(backend, live);
  backend.Run(CombineRows{packed.rows(), MatrixOf(whole), index.data(), {MatrixOf(packed)}});
  return whole;
}

}  // namespace lossd
