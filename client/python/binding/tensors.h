// Tensors and memory between Python and C++.
#pragma once

#include <nanobind/nanobind.h>

#include "lossd/tensor.h"

namespace lossd::python {

// Python hands addresses over as integers.
inline void* Pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Borrows from {name: (address, dtype, shape, cuda index or -1) or (head, dtype)}. The caller keeps
// them alive.
TensorMap Borrow(const nanobind::dict& tensors);

// To {name: (uint8 torch tensor or None if empty, dtype, shape)}, without a copy.
nanobind::dict Export(const TensorMap& tensors);

// Takes memory from a Python function: bytes -> (owner, address), or None if there is none left.
// It may be used without the GIL.
class PythonAllocator : public Allocator {
 public:
  explicit PythonAllocator(nanobind::handle function) : function_(function) {}
  Buffer Allocate(int64_t bytes) override;

 private:
  nanobind::handle function_;
};

}  // namespace lossd::python
