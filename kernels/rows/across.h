// Row kernels over a vocabulary that is spread over ranks.
#pragma once

#include <array>

#include "kernels/communicator.h"
#include "kernels/rows/staged.h"

namespace lossd {

// Runs a kernel on this rank's columns, with each of its reductions taken over all ranks'. Without
// a communicator, the columns are the whole row.
template <class Kernel>
void RunAcross(Communicator* communicator, Backend& backend, const Kernel& kernel) {
  if (communicator == nullptr) return backend.Run(kernel);
  Staged<Kernel> staged{kernel, {communicator->count(), kernel.rows()}};
  std::array<Buffer, kMostReductions> gathered;
  const int64_t bytes = kernel.rows() * sizeof(Slot);
  for (Stage& stage = staged.stage; stage.known < kernel.reductions(); ++stage.known) {
    const Buffer own = backend.Allocate(bytes);
    backend.Zero(own->data(), bytes);  // A kernel may pass over some rows.
    stage.own = static_cast<Slot*>(own->data());
    backend.Run(staged);
    gathered[stage.known] = communicator->Gather(backend, own, bytes);
    stage.gathered[stage.known] = static_cast<const Slot*>(gathered[stage.known]->data());
  }
  backend.Run(staged);
}

}  // namespace lossd
