// What a call would return, for a compiler that must know before there are any values.
#pragma once

#include <nanobind/nanobind.h>

namespace lossd::python {

// ({output: (dtype, shape)}, the inputs that Backward reads). `inputs` are on the host. Ids, masks
// and the like are read and checked, and hidden states, heads and given matrices are not.
nanobind::tuple Outline(const nanobind::dict& loss, const nanobind::dict& inputs);

}  // namespace lossd::python
