// The part of lossd._core for sequences that are split over ranks.

#include "lossd/sequence_group.h"

#include "client/python/binding/calls.h"

namespace lossd::python {
namespace {

// The core calls the result without the GIL. Python owns it, and so destroys it with the GIL.
SequenceGroup::AllGather FromPython(const nb::callable& all_gather) {
  return [all_gather](const std::string& own) {
    const nb::gil_scoped_acquire gil;
    const nb::object gathered = all_gather(nb::bytes(own.data(), own.size()));
    std::vector<std::string> all;
    for (const nb::handle each : gathered) {
      const auto bytes = nb::cast<nb::bytes>(each);
      all.emplace_back(bytes.c_str(), bytes.size());
    }
    return all;
  };
}

}  // namespace

void BindSequenceGroup(nb::module_& module) {
  nb::class_<SequenceGroup, Executor>(module, "SequenceGroup")
      .def(
          "__init__",
          [](SequenceGroup* self, Executor& executor, int rank, const nb::callable& all_gather) {
            new (self) SequenceGroup(executor, rank, FromPython(all_gather));
          },
          nb::keep_alive<1, 2>())
      .def_static("abort", [](const nb::callable& all_gather, int code, const nb::bytes& text) {
        SequenceGroup::Abort(FromPython(all_gather),
                             {static_cast<Code>(code), std::string(text.c_str(), text.size())});
      });
}

}  // namespace lossd::python
