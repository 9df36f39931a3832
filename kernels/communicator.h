// The collectives that move a step's data between the ranks that share its vocabulary.
#pragma once

#include <span>

#include "kernels/backend.h"

namespace lossd {

// All ranks must make the same calls in the same order. If a rank has failed instead of coming to a
// collective, the call throws on the others: see Votes::Together.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int count() const = 0;

  // All-gather: every rank's `bytes`, rank after rank, in stream order.
  virtual Buffer Gather(Backend& backend, const Buffer& own, int64_t bytes) = 0;

  // Reduce: adds every rank's numbers, which lie in `owner`, into the first rank's. It starts
  // behind the backend's work so far, and runs beside what follows until Join.
  virtual void Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) = 0;
  virtual void Join(Backend& backend) = 0;
};

}  // namespace lossd
