// A VocabGroup whose collectives are those of a Python object. _core.pyi lists its methods.
#pragma once

#include <nanobind/nanobind.h>

#include "lossd/vocab_group.h"

namespace lossd::python {

// Made with the GIL, and used without it. The caller keeps the object alive.
class PythonGroup : public VocabGroup {
 public:
  explicit PythonGroup(nanobind::handle object);

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void AllGatherOnHost(std::span<const char> own, std::span<char> all) override;
  // Python finds the stream itself: it is PyTorch's current one.
  void AllGather(const Placement& placement, const void* own, void* all, int64_t bytes) override;
  void StartAllReduce(const Placement& placement, std::span<float> numbers) override;
  void Join(const Placement& placement) override;

 private:
  nanobind::handle object_;
  int rank_;
  int size_;
};

// A vote for Python's part of a pass. Throws on all ranks if any brings an error: a code above 0.
void Vote(nanobind::handle group, int code, const nanobind::bytes& message);

}  // namespace lossd::python
