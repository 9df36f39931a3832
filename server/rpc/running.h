// A call's Forward and Backward on its worker.
#pragma once

#include "server/rpc/call.h"
#include "server/rpc/worker.h"

namespace lossd {

// Throws out of an early Forward whose rows are late while other calls wait.
struct Starved : std::exception {};

// Both return when the work has been enqueued on the device.

// With `arriving`, scores the rows as they land, and may throw Starved.
Awaited RunForward(ServerCall& call, OpenStep& open, bool in_blocks, const wire::Incoming* arriving,
                   EngineResult& result);

// `then` runs on the worker's stream too.
Awaited RunBackward(ServerCall& call, OpenStep& open, const TensorMap& upstream, bool in_blocks,
                    EngineGradients& gradients, const std::function<void(Backend&)>& then = nullptr,
                    const decltype(EngineContext::place)& place = nullptr,
                    bool accept_entries = false);

}  // namespace lossd
