#include "wire/tensors.h"

#include <cmath>

#include "base/fail.h"

namespace lossd::wire {
namespace {

constexpr int kMaxDimensions = 16;

Tensor FromValues(const std::string& name, const Tensor& layout, const v1::Tensor& message) {
  const int64_t count = layout.rows() * layout.cols();
  if (message.values_size() != count) {
    Refuse("{}.values: got {} numbers, want {} for shape {}", name, message.values_size(), count,
           Describe(layout.shape));
  }
  const bool is_unsigned = layout.dtype == DType::kU8 || layout.dtype == DType::kBool;
  const int bits = layout.dtype == DType::kBool ? 1 : 8 * SizeOf(layout.dtype);
  const double end = std::ldexp(1, is_unsigned ? bits : bits - 1);
  for (const double value : message.values()) {
    const bool fits =
        value >= (is_unsigned ? 0 : -end) && value < end && value == std::trunc(value);
    if (!IsFloat(layout.dtype) && !fits) {
      Refuse("{}.values: got {}, want a value of type {}", name, value, NameOf(layout.dtype));
    }
  }
  return HostTensor(layout.dtype, {count}, {message.values().data(), static_cast<size_t>(count)});
}

}  // namespace

Tensor LayoutOf(const std::string& name, const v1::Tensor& message) {
  if (message.shape_size() > kMaxDimensions) {
    Refuse("{}.shape: got {} dimensions, want at most {}", name, message.shape_size(),
           kMaxDimensions);
  }
  Tensor tensor{static_cast<DType>(message.dtype()),
                {message.shape().begin(), message.shape().end()}};
  // Zeros are passed over, so that no partial product can overflow either.
  double elements = 1;
  for (const int64_t size : tensor.shape)
    elements *= size < 0 ? INFINITY : std::max<int64_t>(size, 1);
  if (elements > 0x1p48) {
    Refuse("{}.shape: got {}, want sizes from 0 whose product is at most 2^48", name,
           Describe(tensor.shape));
  }
  if (message.has_packed_rows()) {
    if (message.packed_rows() < 0 || message.packed_rows() > tensor.rows()) {
      Refuse("{}.packed_rows: got {}, want 0 to {}", name, message.packed_rows(), tensor.rows());
    }
    tensor.packed_rows = message.packed_rows();
  }
  return tensor;
}

void SetLayout(const Tensor& tensor, v1::Tensor& message) {
  message.set_dtype(static_cast<v1::DType>(tensor.dtype));
  message.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  if (tensor.packed_rows) message.set_packed_rows(*tensor.packed_rows);
}

void SetInline(const Tensor& tensor, Backend& backend, v1::Tensor& message, bool as_values) {
  SetLayout(tensor, message);
  const Tensor host = OnHost(backend, tensor);
  if (as_values) {
    const std::vector<double> values = Convert<double>(host);
    message.mutable_values()->Assign(values.begin(), values.end());
  } else {
    message.mutable_data()->assign(host.values<char>().begin(), host.values<char>().end());
  }
}

Tensor FromInline(const std::string& name, const v1::Tensor& message, Backend& backend) {
  Tensor tensor = LayoutOf(name, message);
  if (message.has_data() && std::ssize(message.data()) != tensor.bytes()) {
    Refuse("{}.data: got {} bytes, want {} for {} {}", name, message.data().size(), tensor.bytes(),
           NameOf(tensor.dtype), Describe(tensor.shape));
  }
  const Tensor values = message.has_data() ? Tensor() : FromValues(name, tensor, message);
  const void* from = message.has_data() ? message.data().data() : values.data;
  if (IsFloat(tensor.dtype)) {
    tensor = Allocated(backend, tensor);
    backend.Upload(tensor.data, from, tensor.bytes());
  } else {
    tensor.owner = AllocateOnHost(tensor.bytes());
    tensor.data = tensor.owner->data();
    std::copy_n(static_cast<const char*>(from), tensor.bytes(), static_cast<char*>(tensor.data));
  }
  return tensor;
}

}  // namespace lossd::wire
