#include "client/python/binding/outline.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/python/binding/messages.h"
#include "client/python/binding/tensors.h"
#include "engine/loss_step.h"
#include "engine/losses/registry.h"

namespace lossd::python {

namespace nb = nanobind;

nb::tuple Outline(const nb::dict& loss, const nb::dict& inputs) {
  Request request{.loss = {}, .inputs = Borrow(inputs)};
  Fill(request.loss, loss);
  std::unique_ptr<Loss> made = MakeLoss(request.loss, request.inputs, *OpenBackend({}), {}).loss;
  nb::dict outputs;
  for (const auto& [name, output] : made->task().outputs) {
    outputs[name.c_str()] = nb::make_tuple(static_cast<int>(output.dtype), output.shape);
  }
  const auto make = made->task().model.weight.empty() ? MakeMatrixStep : MakeHeadStep;
  return nb::make_tuple(outputs, make(std::move(made), request, nullptr)->Needs());
}

}  // namespace lossd::python
