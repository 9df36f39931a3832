#include "kernels/arrays.h"

#include "kernels/rows/combine.h"
#include "kernels/spread.h"

namespace lossd {

Tensor Allocated(Backend& backend, Tensor tensor) {
  tensor.device = backend.device();
  tensor.owner = backend.Allocate(tensor.held_bytes());
  tensor.spread = nullptr;
  tensor.data = tensor.owner->data();
  return tensor;
}

Tensor OnHost(Backend& backend, const Tensor& tensor) {
  if (tensor.device.is_cpu() && !tensor.slice) return tensor;
  Tensor copy{.dtype = tensor.dtype, .shape = tensor.shape, .packed_rows = tensor.packed_rows};
  copy.owner = AllocateOnHost(tensor.bytes());
  copy.data = copy.owner->data();
  LoadBytes(backend, tensor, 0, copy.data, tensor.bytes());
  return copy;
}

Tensor OnDevice(Backend& backend, const Tensor& tensor) {
  if (tensor.device == backend.device()) return tensor;
  Tensor copy = Allocated(backend, tensor);
  backend.Upload(copy.data, tensor.data, tensor.bytes());
  return copy;
}

void StoreBytes(Backend& backend, const Tensor& to, int64_t offset, const void* from,
                int64_t bytes) {
  if (to.slice) return to.spread->Store(backend, offset, from, bytes);
  backend.Copy(static_cast<char*>(to.data) + offset, from, bytes);
  backend.Synchronize();
}

void LoadBytes(Backend& backend, const Tensor& from, int64_t offset, void* to, int64_t bytes) {
  if (from.slice) return from.spread->Load(backend, offset, to, bytes);
  if (bytes == 0) return;
  backend.Copy(to, static_cast<const char*>(from.data) + offset, bytes);
  backend.Synchronize();
}

Digest HashOf(Backend& backend, const Tensor& tensor) {
  return tensor.slice ? tensor.spread->Hash(backend) : backend.Hash(tensor.data, tensor.bytes(), 0);
}

Tensor SumOf(Backend& backend, const Tensor& first, const Tensor* second, DType dtype) {
  if (first.spread) return first.spread->Plus(backend, second, dtype);
  Tensor sum = Allocated(backend, {.dtype = dtype, .shape = first.shape, .slice = first.slice});
  backend.Run(CombineRows{sum.held().rows,
                          MatrixOf(sum),
                          nullptr,
                          {MatrixOf(first)},
                          second != nullptr ? Term{MatrixOf(*second)} : Term{}});
  return sum;
}

void AddTo(Backend& backend, const Tensor& sum, const Tensor& term) {
  if (sum.spread) return sum.spread->Add(backend, term);
  backend.Run(
      CombineRows{sum.held().rows, MatrixOf(sum), nullptr, {MatrixOf(sum)}, {MatrixOf(term)}});
}

void Clear(Backend& backend, const Matrix& matrix) {
  if (matrix) backend.Zero(matrix.data, matrix.rows * matrix.stride * SizeOf(matrix.dtype));
}

void CopyRows(Backend& backend, const Matrix& out, const Matrix& in, const float* scale) {
  backend.Run(CombineRows{out.rows, out, nullptr, {.source = in, .common = scale}});
}

void ScatterRows(Backend& backend, const Matrix& sums, std::span<const int32_t> to,
                 const float* scale, const Matrix& out) {
  std::vector<int32_t> targets;
  std::vector<int32_t> first;
  std::vector<int32_t> second;
  for (int32_t row = 0; row < std::ssize(to); ++row) {
    if (targets.empty() || targets.back() != to[row]) {
      targets.push_back(to[row]);
      first.push_back(row);
      second.push_back(-1);
    } else if (second.back() < 0) {
      second.back() = row;
    } else {  // The kernel takes two terms, so any further row joins the second beforehand.
      const Matrix sum = sums.Rows(second.back(), 1);
      backend.Run(CombineRows{1, sum, nullptr, {sum}, {sums.Rows(row, 1)}});
    }
  }
  const DeviceArray out_rows(backend, targets);
  const DeviceArray firsts(backend, first);
  const DeviceArray seconds(backend, second);
  if (std::ssize(targets) < out.rows) Clear(backend, out);
  backend.Run(CombineRows{std::ssize(targets),
                          out,
                          out_rows.data(),
                          {.source = sums, .rows = firsts.data(), .common = scale},
                          {.source = sums, .rows = seconds.data(), .common = scale}});
}

Tensor GroupSums(Backend& backend, const Matrix& in, int64_t group, int64_t groups) {
  Tensor sums = Allocated(backend, {DType::kF32, {groups, in.cols}});
  if (in.rows == 0) {
    backend.Zero(sums.data, sums.bytes());
  } else {
    backend.SumRows({in, group, MatrixOf(sums)});
  }
  return sums;
}

}  // namespace lossd
