#include "lossd/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/float16.h"

namespace lossd {
namespace {

// Calls `visit` with the elements of a host tensor in their own type; 16-bit floats as their bits.
template <class Visit>
void WithValues(const Tensor& tensor, Visit visit) {
  switch (tensor.dtype) {
    case DType::kF32:
      return visit(tensor.values<float>());
    case DType::kF64:
      return visit(tensor.values<double>());
    case DType::kI64:
      return visit(tensor.values<int64_t>());
    case DType::kI32:
      return visit(tensor.values<int32_t>());
    case DType::kI16:
      return visit(tensor.values<int16_t>());
    case DType::kI8:
      return visit(tensor.values<int8_t>());
    case DType::kU8:
    case DType::kBool:
      return visit(tensor.values<uint8_t>());
    case DType::kF16:
    case DType::kBF16:
      return visit(tensor.values<uint16_t>());
  }
}

}  // namespace

int64_t Elements(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string Describe(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

int64_t Tensor::rows() const {
  if (packed_rows) return *packed_rows;
  return shape.empty() ? 1 : Elements(std::span(shape).first(shape.size() - 1));
}

Tensor HostTensor(DType dtype, Shape shape) {
  Tensor tensor{dtype, std::move(shape)};
  tensor.owner = AllocateOnHost(tensor.bytes());
  tensor.data = tensor.owner->data();
  std::memset(tensor.data, 0, tensor.bytes());
  return tensor;
}

Tensor HostTensor(DType dtype, Shape shape, std::span<const double> values) {
  Tensor tensor = HostTensor(dtype, std::move(shape));
  WithValues(tensor, [&]<class Stored>(std::span<Stored> out) {
    std::transform(values.begin(), values.end(), out.begin(), [&](double value) -> Stored {
      if constexpr (std::is_same_v<Stored, uint16_t>) {
        const auto narrow = static_cast<float>(value);
        return dtype == DType::kBF16 ? ToBf16(narrow) : ToF16(narrow);
      } else {
        return static_cast<Stored>(value);
      }
    });
  });
  return tensor;
}

Tensor Scalar(double value) { return HostTensor(DType::kF32, {}, {&value, 1}); }

template <class T>
std::vector<T> Convert(const Tensor& tensor) {
  std::vector<T> out;
  WithValues(tensor, [&]<class Stored>(std::span<Stored> values) {
    if constexpr (std::is_same_v<Stored, uint16_t>) {
      out.reserve(values.size());
      for (const uint16_t bits : values) {
        out.push_back(tensor.dtype == DType::kBF16 ? FromBf16(bits) : FromF16(bits));
      }
    } else {
      out.assign(values.begin(), values.end());
    }
  });
  return out;
}

template std::vector<double> Convert(const Tensor&);
template std::vector<int64_t> Convert(const Tensor&);

}  // namespace lossd
