// Tensors to and from the messages that announce them. The server and the client share this folder.
#pragma once

#include <google/protobuf/map.h>

#include "kernels/arrays.h"
#include "lossd/v1/tensor.pb.h"

namespace lossd::wire {

using Tensors = google::protobuf::Map<std::string, v1::Tensor>;

inline constexpr int kMaxMessageBytes = 64 << 20;
// The largest HTTP/2 frame. A chunk fits in one.
inline constexpr int kFrameBytes = 4 << 20;
// Larger tensors are streamed.
inline constexpr int64_t kInlineBytes = 256 << 10;
// Fewer bytes than this do not repay the opening of lanes.
inline constexpr int64_t kLanesFromBytes = 4 << 20;

// Type, shape and packing, without memory. Refuses sizes that are negative or overflow.
Tensor LayoutOf(const std::string& name, const v1::Tensor& message);
void SetLayout(const Tensor& tensor, v1::Tensor& message);

// Puts the elements into the message, as bytes or as numbers. They are on the host or on the
// backend's device.
void SetInline(const Tensor& tensor, Backend& backend, v1::Tensor& message, bool as_values = false);

// The tensor of a message that has `data` or `values`. Floats go to the backend's device. Integers,
// which only formulas read, stay on the host.
Tensor FromInline(const std::string& name, const v1::Tensor& message, Backend& backend);

}  // namespace lossd::wire
