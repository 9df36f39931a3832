// What a Forward or Compute does beyond the usual if its Call has a `shard`.
#pragma once

#include "server/rpc/call.h"

namespace lossd {

// Lives as long as its call. For a call without a shard, it only runs the handler.
class ShardCall {
 public:
  ShardCall(ServerCall& call, const v1::Call& message) : call_(call), message_(message) {}

  // Checks the shard and runs the handler. If either fails before Finish, so do the other ranks.
  void Run(const std::function<void()>& handler);

  // Once this shard's scores are ready: waits for the others. Then `result` has the outputs of the
  // whole loss, and the step takes the upstream gradient of that.
  void Finish(OpenStep& open, EngineResult& result);

  // Adds the whole step to the training metrics, on one of the group's calls.
  void Record(const OpenStep& open) const;

 private:
  void Check() const;

  ServerCall& call_;
  const v1::Call& message_;
  bool met_ = false;  // The rendezvous has heard from this call.
  std::optional<v1::Training> training_;
};

}  // namespace lossd
