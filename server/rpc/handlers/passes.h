// Runs a step's two passes on its worker, and records them. Compute, Forward and Backward share it.
#pragma once

#include "server/rpc/call.h"

namespace lossd {

// Thrown by a Forward that began before its inputs had arrived, if it has to wait for them while
// other calls wait for the worker. The caller runs it again once all inputs are there.
struct InputStall : std::exception {};

// Returns when the work has been enqueued on the device. `streamed` is EngineContext's. With
// `arriving`, scores the rows as they land, and may throw InputStall.
PendingWork RunForward(ServerCall& call, OpenStep& open, bool streamed,
                       const wire::Incoming* arriving, EngineResult& result);

struct BackwardSettings {
  // As in EngineContext.
  bool streamed = false;
  bool accept_entries = false;
  decltype(EngineContext::place) place = nullptr;
  // Enqueues more work on the worker's stream, behind the gradients.
  std::function<void(Backend&)> then = nullptr;
};

// Returns when the work has been enqueued on the device.
PendingWork RunBackward(ServerCall& call, OpenStep& open, const TensorMap& upstream,
                        const BackwardSettings& settings, EngineGradients& gradients);

// These add a pass that has succeeded to the training metrics and the tenant's counts.
void RecordForward(ServerCall& call, const OpenStep& open, const EngineResult& result);
void RecordBackward(ServerCall& call, const OpenStep& open, const v1::Report& report);

template <class Reply>
void FillReport(const EngineResult& result, Reply& reply) {
  *reply.mutable_report() = result.report;
  reply.mutable_warnings()->Assign(result.warnings.begin(), result.warnings.end());
}

}  // namespace lossd
