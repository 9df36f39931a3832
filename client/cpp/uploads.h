// Sends heads to the server.
#pragma once

#include "client/cpp/client.h"
#include "client/cpp/session.h"

namespace lossd {

// The server keeps the head for at least as long as this stream lives.
using Pin = Stream<v1::PutHeadRequest, v1::PutHeadResponse>;

// Sends the weight unless the server has it. It may forget `replaces`.
std::unique_ptr<Pin> CacheWeight(Session& session, Connection& connection, const Tensor& weight,
                                 const std::string& id, const std::string& replaces,
                                 Backend& backend, const Patience& patience);

v1::Head PutNamedHead(Session& session, Connection& connection, const std::string& name,
                      const HeadParts& parts, Backend& backend, const Patience& patience);

}  // namespace lossd
