// Rank 0, as the service sees it.
#pragma once

#include "engine/runner.h"
#include "lossd/v1/service.pb.h"
#include "server/shard/command_queue.h"

namespace lossd::shard {

// Turns the service's operations into commands for all ranks, and does rank 0's share of each. The
// Host owns it, and it must outlive the tensors and steps that it gives out. Thread-safe.
class Leader {
 public:
  // Returns once all ranks have joined through `listener`.
  Leader(const Link& listener, const Options& options);

  int size() const { return group_.size; }
  Watchdog& watchdog() { return group_.control.watchdog(); }

  // A PlaceHead: allocates a slice on each rank. A tensor that cannot be a head is allocated whole
  // on this rank, and the checks of the request refuse it later.
  Tensor Place(Backend& backend, const std::string& name, const Tensor& layout);

  // A request without a spread head runs on this rank alone.
  EngineResult Forward(StepRunner& engine, const Request& request, const EngineContext& context);

  // Adds the other ranks, and the collectives.
  void Describe(v1::StatusResponse& status);

 private:
  Group group_;
  CommandQueue commands_;
};

bool IsSharded(const Request& request);

}  // namespace lossd::shard
