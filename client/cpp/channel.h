// A gRPC channel to a server, and the settings that it is made from.
#pragma once

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <filesystem>

#include "lossd/options.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd {

using Stub = v1::Lossd::Stub;

// The token, the contents of the TLS files, and the working directory, as they were when the client
// was made. Channels are opened at any time after that, and must not depend on what has become of
// the files or of the directory.
struct ChannelSettings {
  // Reads the files, or throws.
  explicit ChannelSettings(const ClientOptions& options);

  // With the files' present contents, if those are readable and have changed: for when the server
  // no longer accepts the old certificate, or shows one of a new authority.
  std::optional<ChannelSettings> Renewed() const;

  std::string token;
  std::filesystem::path folder;  // that relative paths start from
  TlsFiles paths;
  grpc::SslCredentialsOptions pem;  // all empty without TLS
};

// One connection to a server, made on first use. Thread-safe.
class Channel {
 public:
  Channel(std::string server, const ChannelSettings& settings);

  const std::string address;
  const std::string token;
  const std::unique_ptr<Stub> stub;
  // Set by the first call whose end says that the server is shutting down.
  mutable std::atomic<bool> draining = false;
};

}  // namespace lossd
