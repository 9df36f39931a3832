// Owning arrays on a backend's device, and copies to and from them.
#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "lossd/tensor.h"

namespace lossd {

// The rows that `data` holds, with all dimensions but the last as rows.
inline Matrix MatrixOf(const Tensor& tensor) {
  return {tensor.data, tensor.dtype, tensor.held().rows, tensor.cols(), tensor.cols()};
}

template <class T>
class DeviceArray {
 public:
  DeviceArray() = default;
  DeviceArray(Backend& backend, int64_t size)
      : buffer_(backend.AllocateInternal(size * sizeof(T))) {}
  // No values give a null array, which kernels read as "absent".
  DeviceArray(Backend& backend, std::span<const T> values) {
    if (values.empty()) return;
    buffer_ = backend.AllocateInternal(values.size_bytes());
    backend.Upload(data(), values.data(), values.size_bytes());
  }
  DeviceArray(Backend& backend, const std::vector<T>& values)
      : DeviceArray(backend, std::span(values)) {}

  const Buffer& buffer() const { return buffer_; }
  T* data() const { return buffer_ ? static_cast<T*>(buffer_->data()) : nullptr; }
  T* from(int64_t first) const { return buffer_ ? data() + first : nullptr; }

  void Download(Backend& backend, std::span<T> out) const {
    backend.Download(out.data(), data(), out.size_bytes());
  }

 private:
  Buffer buffer_;
};

// Results that are still on the device, and where on the host they belong.
struct Pending {
  std::vector<Fetch> fetches;
  std::vector<Buffer> buffers;

  template <class T>
  void Add(const Buffer& from, std::span<T> to) {
    fetches.push_back({to.data(), from->data(), static_cast<int64_t>(to.size_bytes())});
    buffers.push_back(from);
  }

  void Append(const Pending& more) {
    fetches.insert(fetches.end(), more.fetches.begin(), more.fetches.end());
    buffers.insert(buffers.end(), more.buffers.begin(), more.buffers.end());
  }

  void Wait(Backend& backend) const {
    for (const Fetch& fetch : fetches) backend.Download(fetch.to, fetch.from, fetch.bytes);
  }
};

// A matrix that owns its memory.
struct Scratch : Matrix {
  Scratch() = default;
  Scratch(Backend& backend, DType type, int64_t height, int64_t width)
      : Matrix{nullptr, type, height, width, PaddedStride(width)},
        buffer(backend.Allocate(Bytes(type, height, width))) {
    data = buffer->data();
  }

  static int64_t Bytes(DType type, int64_t height, int64_t width) {
    return height * PaddedStride(width) * SizeOf(type);
  }
  int64_t bytes() const { return Bytes(dtype, rows, cols); }

  Buffer buffer;
};

// Gives a tensor that so far has only a type and a shape its memory, uninitialised.
Tensor Allocated(Backend& backend, Tensor tensor);

// The tensor itself if it is on the host, else a copy. It must be on the backend's device.
Tensor OnHost(Backend& backend, const Tensor& tensor);

// The tensor itself if it is on the backend's device, else a copy of the host tensor.
Tensor OnDevice(Backend& backend, const Tensor& tensor);

// These five reach all rows of a sharded tensor too.

// The other end is on the host or the backend's device. Both wait.
void StoreBytes(Backend& backend, const Tensor& to, int64_t offset, const void* from,
                int64_t bytes);
void LoadBytes(Backend& backend, const Tensor& from, int64_t offset, void* to, int64_t bytes);
Digest HashOf(Backend& backend, const Tensor& tensor);
// first + second, or `first` alone, rounded once.
Tensor SumOf(Backend& backend, const Tensor& first, const Tensor* second, DType dtype);
// Does all of it, or throws and does nothing.
void AddTo(Backend& backend, const Tensor& sum, const Tensor& term);

// Zeros whole rows, padding included. Does nothing to an absent matrix.
void Clear(Backend& backend, const Matrix& matrix);

// In these two, `scale` is one number on the device, or null for 1.
// out = scale * in, converted to out's type.
void CopyRows(Backend& backend, const Matrix& out, const Matrix& in, const float* scale = nullptr);

// out[to[i]] = scale * sums[i], rounded once, and zeros in the other rows. Equal entries of `to`
// lie side by side, and their rows are added up. `sums` is fp32, and is used up.
void ScatterRows(Backend& backend, const Matrix& sums, std::span<const int32_t> to,
                 const float* scale, const Matrix& out);

// The sum of each run of `group` rows, as a [groups, cols] fp32 tensor on the device.
Tensor GroupSums(Backend& backend, const Matrix& in, int64_t group, int64_t groups);

}  // namespace lossd
