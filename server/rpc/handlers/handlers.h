// The calls that have more to do than one lookup. Each function makes an object of its own file's
// handler class, which holds the call's state until the call ends. They report failure by throwing.
#pragma once

#include "server/rpc/call.h"

namespace lossd {

using ForwardStream = ServerStream<v1::ForwardResponse, v1::ForwardRequest>;
using BackwardStream = ServerStream<v1::BackwardResponse, v1::BackwardRequest>;
using PutHeadStream = ServerStream<v1::PutHeadResponse, v1::PutHeadRequest>;
using LeaseStream = ServerStream<v1::LeaseResponse, v1::LeaseRequest>;
using LaneStream = ServerStream<v1::LaneResponse, v1::LaneRequest>;
using ShareStream = ServerStream<v1::ShareResponse, v1::ShareRequest>;

void ServeCompute(ServerCall& call, const v1::ComputeRequest& request,
                  v1::ComputeResponse& response);
void ServeForward(ServerCall& call, ForwardStream& stream);
void ServeBackward(ServerCall& call, BackwardStream& stream);
void ServePutHead(ServerCall& call, PutHeadStream& stream);
void ServeLease(ServerCall& call, LeaseStream& stream);
void ServeLane(ServerCall& call, LaneStream& stream);
void ServeShare(ServerCall& call, ShareStream& stream);

}  // namespace lossd
