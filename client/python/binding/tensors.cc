#include "client/python/binding/tensors.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/fail.h"
#include "base/size.h"
#include "lossd/client.h"

namespace lossd::python {
namespace {

namespace nb = nanobind;

class PythonBlock : public Block {
 public:
  PythonBlock(nb::object owner, void* data) : owner_(owner.release()), data_(data) {}
  ~PythonBlock() override {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    owner_.dec_ref();
  }
  void* data() const override { return data_; }
  nb::handle owner() const { return owner_; }

 private:
  nb::handle owner_;
  void* data_;
};

nb::object BytesOf(const Tensor& tensor) {
  if (tensor.bytes() == 0) return nb::none();
  if (const auto* block = dynamic_cast<const PythonBlock*>(tensor.owner.get())) {
    return nb::borrow(block->owner());
  }
  const nb::capsule owner(new Buffer(tensor.owner),
                          [](void* buffer) noexcept { delete static_cast<Buffer*>(buffer); });
  return nb::ndarray<nb::pytorch, uint8_t>(tensor.data, {static_cast<size_t>(tensor.bytes())},
                                           owner)
      .cast();
}

}  // namespace

TensorMap Borrow(const nb::dict& tensors) {
  TensorMap borrowed;
  for (const auto [name, description] : tensors) {
    if (nb::len(description) == 2) {
      const auto [head, dtype] = nb::cast<std::pair<const RemoteHead*, int>>(description);
      Tensor& weight = borrowed[nb::cast<std::string>(name)] = static_cast<const Tensor&>(*head);
      weight.dtype = static_cast<DType>(dtype);
      continue;
    }
    auto [address, dtype, shape, device] =
        nb::cast<std::tuple<uintptr_t, int, Shape, int>>(description);
    if (address == 0 && Elements(shape) > 0) {
      Refuse("{}: got a tensor without memory, want a plain one", nb::cast<std::string>(name));
    }
    borrowed[nb::cast<std::string>(name)] = {static_cast<DType>(dtype), std::move(shape),
                                             Pointer(address), Device{device}};
  }
  return borrowed;
}

nb::dict Export(const TensorMap& tensors) {
  nb::dict exported;
  for (const auto& [name, tensor] : tensors) {
    exported[name.c_str()] =
        nb::make_tuple(BytesOf(tensor), static_cast<int>(tensor.dtype), tensor.shape);
  }
  return exported;
}

Buffer PythonAllocator::Allocate(int64_t bytes) {
  const nb::gil_scoped_acquire gil;
  const nb::object result = function_(bytes);
  if (result.is_none())
    throw OutOfMemory("CUDA out of memory. Tried to allocate " + FormatSize(bytes));
  auto [owner, address] = nb::cast<std::pair<nb::object, uintptr_t>>(result);
  return std::make_shared<PythonBlock>(std::move(owner), Pointer(address));
}

}  // namespace lossd::python
