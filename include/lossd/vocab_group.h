// The collectives of a trainer whose ranks each hold some rows of the head. See
// docs/tensor-parallel.md.
#pragma once

#include <cstdint>
#include <span>

#include "lossd/memory.h"

namespace lossd {

// The trainer implements it, over its own library. All ranks are asked for the same calls in the
// same order, on the thread that called lossd. A method that throws ends the call on its own rank
// alone, so the library must have a timeout.
class VocabGroup {
 public:
  virtual ~VocabGroup() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Fills `all` with every rank's `own`, in rank order, and waits for that. Both are host memory.
  // It is called a dozen times a pass, so it should not wait for work on the device.
  virtual void AllGatherOnHost(std::span<const char> own, std::span<char> all) = 0;

  // The others take memory of the placement's device, and start behind the work on its stream.

  // As above, for `bytes` of each rank. Later work on the stream sees the result.
  virtual void AllGather(const Placement& placement, const void* own, void* all, int64_t bytes) = 0;
  // Starts to replace the numbers with their sum over the ranks.
  virtual void StartAllReduce(const Placement& placement, std::span<float> numbers) = 0;
  // Later work on the stream sees all the sums that have been started.
  virtual void Join(const Placement& placement) = 0;
};

}  // namespace lossd
