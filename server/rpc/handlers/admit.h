// Turns a v1::Call into a step that is within the server's limits.
#pragma once

#include "server/rpc/call.h"

namespace lossd {

// Finds the stored heads that the call names, charges the tenant for the step, and picks its
// worker. The other inputs have only types and shapes so far. They go into `announced`, for the
// caller to receive. `lease` is null for Compute.
std::shared_ptr<OpenStep> AdmitStep(ServerCall& call, const v1::Call& message, const Lease* lease,
                                    wire::Announced& announced);

}  // namespace lossd
