// A server's TLS.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include "server/rpc/options.h"

namespace lossd {

// Plain text without a certificate. Refuses files that gRPC would reject without saying why.
std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const ServerOptions& options);

}  // namespace lossd
