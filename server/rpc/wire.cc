#include "server/rpc/wire.h"

#include <cmath>

#include "kernels/fail.h"
#include "server/engine/size.h"

namespace lossd::wire {
namespace {

constexpr int64_t kInlineBytes = 256 << 10;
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

void Sender::Add(const std::string& name, const Tensor& tensor, v1::Tensor& message) {
  message.set_dtype(static_cast<v1::DType>(tensor.dtype));
  message.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  if (tensor.packed_rows) message.set_packed_rows(*tensor.packed_rows);
  if (form_ == Form::kValues) {
    const std::vector<double> values = Convert<double>(OnHost(backend_, tensor));
    message.mutable_values()->Assign(values.begin(), values.end());
  } else if (form_ == Form::kBytes || (form_ == Form::kBySize && tensor.bytes() <= kInlineBytes)) {
    Copy(tensor, 0, tensor.bytes(), *message.mutable_data());
  } else {
    message.set_streamed(true);
    streamed_[name] = tensor;
  }
}

void Sender::Add(const TensorMap& tensors, Tensors& messages) {
  for (const auto& [name, tensor] : tensors) Add(name, tensor, messages[name]);
}

void Sender::Copy(const Tensor& tensor, int64_t offset, int64_t bytes, std::string& out) {
  out.resize(bytes);
  const char* from = static_cast<const char*>(tensor.data) + offset;
  if (tensor.device.is_cpu()) {
    std::copy_n(from, bytes, out.data());
  } else {
    backend_.Download(out.data(), from, bytes);
  }
}

void Receiver::Add(const std::string& name, const v1::Tensor& message) {
  const int sources = int{message.has_data()} + int{message.values_size() > 0} +
                      int{message.streamed()} + int{message.has_head()};
  if (sources > 1 || message.has_head()) {
    Refuse("{}: got {}, want one of data, values and streamed", name,
           sources > 1 ? "several sources" : "a head");
  }
  const Tensor layout = LayoutOf(name, message);
  bytes_ += layout.bytes();
  if (bytes_ > byte_limit_) {
    Fail(Code::kResourceExhausted, "{}: brings the request to {}, above this server's limit of {}",
         name, FormatSize(bytes_), FormatSize(byte_limit_));
  }
  if (message.has_data() && std::ssize(message.data()) != layout.bytes()) {
    Refuse("{}.data: got {} bytes, want {} for {} {}", name, message.data().size(), layout.bytes(),
           NameOf(layout.dtype), Describe(layout.shape));
  }
  const bool typed = !message.has_data() && !message.streamed();
  const Tensor values = typed ? FromValues(name, layout, message) : Tensor();
  const Tensor& tensor = tensors_[name] = Allocated(backend_, layout);
  if (message.streamed()) {
    received_[name] = 0;
  } else {
    backend_.Upload(tensor.data, typed ? values.data : message.data().data(), tensor.bytes());
  }
}

void Receiver::Add(const v1::Chunk& chunk) {
  const auto found = received_.find(chunk.tensor());
  if (found == received_.end()) {
    Refuse("chunk.tensor: got '{}', want the name of a streamed tensor", chunk.tensor());
  }
  auto& [name, received] = *found;
  const Tensor& tensor = tensors_.at(name);
  const int64_t bytes = std::ssize(chunk.data());
  if (bytes > tensor.bytes() - received) {
    Refuse("{}: got at least {} bytes, want {}", name, received + bytes, tensor.bytes());
  }
  backend_.Upload(static_cast<char*>(tensor.data) + received, chunk.data().data(), bytes);
  received += bytes;
}

bool Receiver::complete() const {
  return std::all_of(received_.begin(), received_.end(), [this](const auto& entry) {
    return entry.second == tensors_.at(entry.first).bytes();
  });
}

TensorMap Receiver::Finish() {
  for (const auto& [name, received] : received_) {
    if (const int64_t bytes = tensors_.at(name).bytes(); received != bytes) {
      Refuse("{}: got {} bytes, want {}", name, received, bytes);
    }
  }
  backend_.Synchronize();
  return std::move(tensors_);
}

void Receiver::RefuseOtherMessage() { Refuse("part: got another kind of message, want a chunk"); }

}  // namespace lossd::wire
