// What the binding's calls share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>

#include "client/python/binding/interrupts.h"
#include "client/python/binding/messages.h"
#include "client/python/binding/tensors.h"
#include "lossd/executor.h"

namespace lossd::python {

namespace nb = nanobind;

// CUDA index or -1, stream, allocating function or None.
using Where = std::tuple<int, uintptr_t, nb::object>;

// Calls function(context) without the GIL.
template <class Function>
auto Unlocked(const Where& where, Interrupts::Mode mode, Function function) {
  const auto& [device, stream, allocate] = where;
  PythonAllocator allocator(allocate);
  Interrupts interrupts(mode);
  const Context context{
      {Device{device}, Pointer(stream), allocate.is_none() ? nullptr : &allocator},
      [&] { return interrupts.Poll(); }};
  const nb::gil_scoped_release released;
  return function(context);
}

// Calls function(inputs, upstream, context) without the GIL, for its Gradients.
template <class Function>
nb::tuple RunBackward(const nb::dict& inputs, const nb::dict& upstream, const Where& where,
                      Interrupts::Mode mode, Function function) {
  const TensorMap given = Borrow(inputs);
  const TensorMap flowing = Borrow(upstream);
  const Gradients gradients = Unlocked(
      where, mode, [&](const Context& context) { return function(given, flowing, context); });
  return nb::make_tuple(Export(gradients.tensors), ToDict(gradients.report));
}

// Adds the classes that need a server.
void BindClient(nb::module_& module);
void BindSequenceGroup(nb::module_& module);

}  // namespace lossd::python
