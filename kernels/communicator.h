// Row kernels over a vocabulary that is spread over ranks.
#pragma once

#include <array>

#include "kernels/backend.h"

namespace lossd {

// The ranks that hold the other columns. All must make the same calls in the same order.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int count() const = 0;
  // Every rank's `bytes`, rank after rank, in stream order.
  virtual Buffer Gather(Backend& backend, const Buffer& own, int64_t bytes) = 0;
};

// Runs a kernel on this rank's columns, with each of its reductions taken over all ranks'. Without
// peers, the columns are the whole row.
template <class Kernel>
void RunAcross(Communicator* peers, Backend& backend, const Kernel& kernel) {
  if (peers == nullptr) return backend.Run(kernel);
  Staged<Kernel> staged{kernel, {peers->count(), kernel.rows()}};
  std::array<Buffer, kMostReductions> gathered;
  const int64_t bytes = kernel.rows() * sizeof(Slot);
  for (Stage& stage = staged.stage; stage.known < kernel.reductions(); ++stage.known) {
    const Buffer own = backend.Allocate(bytes);
    backend.Zero(own->data(), bytes);  // A kernel may pass over some rows.
    stage.own = static_cast<Slot*>(own->data());
    backend.Run(staged);
    gathered[stage.known] = peers->Gather(backend, own, bytes);
    stage.gathered[stage.known] = static_cast<const Slot*>(gathered[stage.known]->data());
  }
  backend.Run(staged);
}

}  // namespace lossd
