#include "client/python/binding/vocab_group.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/group/votes.h"

namespace lossd::python {

namespace nb = nanobind;

PythonGroup::PythonGroup(nb::handle object)
    : object_(object),
      rank_(nb::cast<int>(object.attr("rank"))),
      size_(nb::cast<int>(object.attr("size"))) {}

void PythonGroup::AllGatherOnHost(std::span<const char> own, std::span<char> all) {
  const nb::gil_scoped_acquire gil;
  const auto gathered = nb::cast<nb::bytearray>(
      object_.attr("all_gather_on_host")(nb::bytes(own.data(), own.size())));
  if (gathered.size() != all.size()) {
    Fail(Code::kInternal, "an all-gather gave {} bytes, not {}", gathered.size(), all.size());
  }
  std::copy_n(gathered.c_str(), all.size(), all.data());
}

void PythonGroup::AllGather(const Placement& placement, const void* own, void* all, int64_t bytes) {
  const nb::gil_scoped_acquire gil;
  object_.attr("all_gather")(placement.device.cuda_index, reinterpret_cast<uintptr_t>(own),
                             reinterpret_cast<uintptr_t>(all), bytes);
}

void PythonGroup::StartAllReduce(const Placement& placement, std::span<float> numbers) {
  const nb::gil_scoped_acquire gil;
  object_.attr("start_all_reduce")(placement.device.cuda_index,
                                   reinterpret_cast<uintptr_t>(numbers.data()),
                                   numbers.size_bytes());
}

void PythonGroup::Join(const Placement& /*placement*/) {
  const nb::gil_scoped_acquire gil;
  object_.attr("join")();
}

void Vote(nb::handle group, int code, const nb::bytes& message) {
  PythonGroup ranks(group);
  GroupVotes(ranks).Together([&] {
    if (code != 0) throw Error(static_cast<Code>(code), {message.c_str(), message.size()});
  });
}

}  // namespace lossd::python
