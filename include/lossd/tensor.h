// The contiguous n-dimensional arrays that requests and replies are made of.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lossd/dtype.h"
#include "lossd/memory.h"

namespace lossd {

using Shape = std::vector<int64_t>;

int64_t Elements(std::span<const int64_t> shape);
std::string Describe(const Shape& shape);  // "[4, 7]"

struct NamedHead;
class Spread;

// Consecutive rows of a head.
struct Slice {
  int64_t first = 0;
  int64_t rows = 0;

  int64_t end() const { return first + rows; }
  bool operator==(const Slice&) const = default;
};

struct Tensor {
  DType dtype = DType::kF32;
  Shape shape;
  void* data = nullptr;
  Device device = {};
  // Null when the memory is borrowed. It must then stay valid for the call.
  Buffer owner = nullptr;
  // Set when hidden states hold only their live rows, in order, and `shape` is the full one.
  std::optional<int64_t> packed_rows = std::nullopt;
  // Set on the weight of a named head. A client's has no memory.
  std::shared_ptr<const NamedHead> head = nullptr;
  // Set on a head, or its gradient, that is sharded: `data` holds these rows alone.
  std::optional<Slice> slice = std::nullopt;
  // With `slice`, on the first rank: reaches all rows.
  std::shared_ptr<Spread> spread = nullptr;

  // The stored data, over all ranks, with all dimensions but the last as rows.
  int64_t rows() const;
  int64_t cols() const { return shape.empty() ? 1 : shape.back(); }
  int64_t bytes() const { return rows() * cols() * SizeOf(dtype); }
  // What `data` holds.
  Slice held() const { return slice.value_or(Slice{0, rows()}); }
  int64_t held_bytes() const { return held().rows * cols() * SizeOf(dtype); }

  // Host tensors only.
  template <class T>
  std::span<T> values() const {
    return {static_cast<T*>(data), static_cast<size_t>(bytes()) / sizeof(T)};
  }
};

// What a named head brings beside its weight. Its logits get the bias, the scale and the softcap.
struct NamedHead {
  std::string name;
  std::string id;  // of this version
  std::optional<Tensor> bias;
  double logit_scale = 1;
  double softcap = 0;  // 0: none
};

using TensorMap = std::map<std::string, Tensor>;

// A host tensor of zeros.
Tensor HostTensor(DType dtype, Shape shape);

// A host tensor holding `values`, which are converted to `dtype`.
Tensor HostTensor(DType dtype, Shape shape, std::span<const double> values);

// A float32 scalar on the host.
Tensor Scalar(double value);

// The elements of a host tensor of any type. T is double or int64_t.
template <class T>
std::vector<T> Convert(const Tensor& tensor);

}  // namespace lossd
