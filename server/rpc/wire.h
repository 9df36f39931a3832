// Tensors to and from messages. The server and the client both use it.
#pragma once

#include <google/protobuf/map.h>

#include <functional>
#include <vector>

#include "kernels/arrays.h"
#include "lossd/v1/tensor.pb.h"

namespace lossd::wire {

using Tensors = google::protobuf::Map<std::string, v1::Tensor>;

inline constexpr int64_t kChunkBytes = 1 << 20;
inline constexpr int kMaxMessageBytes = 64 << 20;

// Type, shape and packing, without memory. Refuses sizes that are negative or overflow.
Tensor LayoutOf(const std::string& name, const v1::Tensor& message);

// Small tensors go into the message, and large ones follow it in chunks.
class Sender {
 public:
  enum class Form { kBySize, kStreamed, kBytes, kValues };

  // Tensors are on the host or on the backend's device.
  explicit Sender(Backend& backend, Form form = Form::kBySize) : backend_(backend), form_(form) {}

  void Add(const std::string& name, const Tensor& tensor, v1::Tensor& message);
  void Add(const TensorMap& tensors, Tensors& messages);

  // Sends each chunk in the `chunk` field of a Message. Stops when `write` returns false.
  template <class Message, class Write>
  bool SendChunks(Write write) {
    Message message;
    for (const auto& [name, tensor] : streamed_) {
      for (int64_t offset = 0; offset < tensor.bytes(); offset += kChunkBytes) {
        message.mutable_chunk()->set_tensor(name);
        Copy(tensor, offset, std::min(kChunkBytes, tensor.bytes() - offset),
             *message.mutable_chunk()->mutable_data());
        if (!write(message)) return false;
      }
    }
    return true;
  }

 private:
  void Copy(const Tensor& tensor, int64_t offset, int64_t bytes, std::string& out);

  Backend& backend_;
  Form form_;
  TensorMap streamed_;
};

// Assembles tensors on the backend's device.
class Receiver {
 public:
  // Refuses, before it allocates, tensors that add up to more than `byte_limit`.
  explicit Receiver(Backend& backend, int64_t byte_limit = INT64_MAX)
      : backend_(backend), byte_limit_(byte_limit) {}

  void Add(const std::string& name, const v1::Tensor& message);
  void Add(const v1::Chunk& chunk);

  // Takes chunks until `read` returns false, and refuses any other message.
  template <class Message, class Read>
  void ReceiveChunks(Read read) {
    for (Message message; read(message);) {
      if (!message.has_chunk()) RefuseOtherMessage();
      Add(message.chunk());
    }
  }

  bool complete() const;
  // Refuses if a tensor is incomplete. The results are ready for any stream.
  TensorMap Finish();

 private:
  [[noreturn]] static void RefuseOtherMessage();

  Backend& backend_;
  int64_t byte_limit_;
  int64_t bytes_ = 0;
  TensorMap tensors_;
  std::map<std::string, int64_t> received_;  // of the streamed tensors
};

}  // namespace lossd::wire
