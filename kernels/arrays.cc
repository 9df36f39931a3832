#include "kernels/arrays.h"

namespace lossd {

Tensor Allocated(Backend& backend, Tensor tensor) {
  tensor.device = backend.device();
  tensor.owner = backend.Allocate(tensor.bytes());
  tensor.data = tensor.owner->data();
  return tensor;
}

Tensor OnHost(Backend& backend, const Tensor& tensor) {
  if (tensor.device.is_cpu()) return tensor;
  Tensor copy = tensor;
  copy.device = {};
  copy.owner = AllocateOnHost(tensor.bytes());
  copy.data = copy.owner->data();
  backend.Download(copy.data, tensor.data, tensor.bytes());
  return copy;
}

Tensor OnDevice(Backend& backend, const Tensor& tensor) {
  if (tensor.device == backend.device()) return tensor;
  Tensor copy = Allocated(backend, tensor);
  backend.Upload(copy.data, tensor.data, tensor.bytes());
  return copy;
}

void Clear(Backend& backend, const Matrix& matrix) {
  if (matrix) backend.Zero(matrix.data, matrix.rows * matrix.stride * SizeOf(matrix.dtype));
}

void CopyRows(Backend& backend, const Matrix& out, const Matrix& in, float scale) {
  backend.Run(CombineRows{out.rows, out, nullptr, {.source = in, .scale = scale}});
}

Tensor GroupSums(Backend& backend, const Matrix& in, int64_t group, int64_t groups) {
  Tensor sums = Allocated(backend, {DType::kF32, {groups, in.cols}});
  if (in.rows == 0) {
    backend.Zero(sums.data, sums.bytes());
  } else {
    backend.SumRows({in, group, sums.matrix()});
  }
  return sums;
}

}  // namespace lossd
