// A matrix whose rows lie on several ranks, as the first rank sees it.
#pragma once

#include "kernels/backend.h"
#include "lossd/tensor.h"

namespace lossd {

// Thread-safe. The other ranks free their rows when it is destroyed.
// arrays.h has the same operations for any tensor.
class Spread {
 public:
  virtual ~Spread() = default;

  // Offsets count bytes of the whole matrix. The other end is on the host or the backend's device.
  // These three wait.
  virtual void Store(Backend& backend, int64_t offset, const void* from, int64_t bytes) = 0;
  virtual void Load(Backend& backend, int64_t offset, void* to, int64_t bytes) = 0;
  virtual Digest Hash(Backend& backend) = 0;

  // `other` is spread in the same way.
  virtual Tensor Plus(Backend& backend, const Tensor* other, DType dtype) = 0;
  virtual void Add(Backend& backend, const Tensor& other) = 0;
};

// Gives a head that has only a type and a shape its memory: on one device, or spread over ranks.
using PlaceHead = std::function<Tensor(Backend&, const std::string& name, const Tensor& layout)>;

}  // namespace lossd
