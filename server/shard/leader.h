// Rank 0, as the service sees it.
#pragma once

#include "engine/runner.h"
#include "lossd/v1/service.pb.h"
#include "server/shard/orders.h"

namespace lossd::shard {

// Thread-safe. It must outlive the tensors and steps that it gives out.
class Leader {
 public:
  // Returns once all ranks have joined through `listener`.
  Leader(const Link& listener, const Options& options);

  int size() const { return group_.count(); }
  Watch& watch() { return group_.watch(); }

  // A PlaceHead. What cannot be a head stays whole, for the checks that follow to refuse.
  Tensor Place(Backend& backend, const std::string& name, const Tensor& layout);

  // A request without a spread head runs on this rank alone.
  EngineResult Forward(StepRunner& engine, const Request& request, const EngineContext& context);

  // Adds the other ranks, and the collectives.
  void Describe(v1::StatusResponse& status);

 private:
  Group group_;
  Orders orders_;
};

bool IsSharded(const Request& request);

}  // namespace lossd::shard
