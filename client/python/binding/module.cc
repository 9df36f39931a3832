// lossd._core. _core.pyi describes it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/size.h"
#include "client/python/binding/calls.h"
#include "client/python/binding/outline.h"
#include "client/python/binding/vocab_group.h"
#include "engine/losses/ratios.h"
#include "engine/losses/registry.h"
#include "lossd/engine.h"
#include "lossd/error.h"

namespace lossd::python {
namespace {

std::optional<PythonGroup> GroupOf(nb::handle group) {
  return group.is_none() ? std::nullopt : std::optional<PythonGroup>(std::in_place, group);
}

Context Over(std::optional<PythonGroup>& group, Context context) {
  if (group) context.vocab_group = &*group;
  return context;
}

nb::tuple Forward(Executor& executor, const nb::dict& loss, const nb::dict& execution,
                  const nb::dict& modes, const nb::dict& inputs,
                  const std::map<std::string, int>& gradients, const Where& where,
                  Interrupts::Mode mode, nb::handle group) {
  Request request{.loss = {}, .inputs = Borrow(inputs)};
  Fill(request.loss, loss);
  Fill(request.execution, execution);
  if (modes.contains("sampling"))
    Fill(request.sampling.emplace(), nb::cast<nb::dict>(modes["sampling"]));
  if (modes.contains("fp8")) Fill(request.fp8.emplace(), nb::cast<nb::dict>(modes["fp8"]));
  for (const auto& [name, dtype] : gradients) request.gradients[name] = static_cast<DType>(dtype);
  std::optional<PythonGroup> ranks = GroupOf(group);
  const Result result = Unlocked(where, mode, [&](const Context& context) {
    return executor.Forward(request, Over(ranks, context));
  });
  return nb::make_tuple(Export(result.outputs), ToDict(result.report), result.warnings,
                        result.step);
}

nb::tuple Backward(Step& step, const nb::dict& inputs, const nb::dict& upstream, const Where& where,
                   Interrupts::Mode mode, nb::handle group) {
  std::optional<PythonGroup> ranks = GroupOf(group);
  return RunBackward(inputs, upstream, where, mode,
                     [&](const TensorMap& given, const TensorMap& flowing, const Context& context) {
                       return step.Backward(given, flowing, Over(ranks, context));
                     });
}

void Check(const nb::dict& loss) {
  v1::Loss options;
  Fill(options, loss);
  CheckOptions(options);
}

void Translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object raised =
        nb::module_::import_("lossd.errors")
            .attr("from_core")(static_cast<int>(error.code()), nb::bytes(error.what()));
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace
}  // namespace lossd::python

NB_MODULE(_core, module) {        // NOLINT(performance-unnecessary-value-param)
  using namespace lossd;          // NOLINT(google-build-using-namespace)
  using namespace lossd::python;  // NOLINT(google-build-using-namespace)
  // A trainer's last graph, and the step in it, often lives until the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(Translate);

  module.attr("version") = LOSSD_VERSION;
  module.attr("means") = nb::list(ToDict(v1::Means()).keys());
  module.attr("ratio_bounds") = std::vector(kRatioBounds.begin(), kRatioBounds.end());
  module.attr("largest_summand") = kLargestSummand;
  module.attr("outlier_ratio") = kOutlierRatio;
  nb::enum_<Interrupts::Mode>(module, "Interrupts")
      .value("NONE", Interrupts::Mode::kNone)
      .value("HANDLERS", Interrupts::Mode::kHandlers)
      .value("SIGINT", Interrupts::Mode::kSigint);
  const nb::arg given;
  const auto group = nb::arg("group").none() = nb::none();
  nb::class_<Step>(module, "Step")
      .def("needs", &Step::Needs)
      .def("backward", Backward, given, given, given, given, group);
  nb::class_<Executor>(module, "Executor")
      .def("forward", Forward, given, given, given, given, given, given, given, group);
  module.def("vote", Vote);
  module.def("engine", [](int64_t workspace) -> std::shared_ptr<Executor> {
    return workspace > 0 ? std::make_shared<Engine>(workspace) : std::make_shared<Engine>();
  });
  BindClient(module);
  BindSequenceGroup(module);
  module.def("check", Check);
  module.def("outline", Outline);
  module.def("parse_size", ParseSize);
}
