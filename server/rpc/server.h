// A running server: the service, health and reflection on one address.
#pragma once

#include <chrono>
#include <memory>

#include "server/rpc/options.h"

namespace grpc {
class Server;
}

namespace lossd {

class FileWatcher;
class Listener;
class Service;
class TlsCredentials;

// Reads "auto", "cpu", "cuda" or "cuda:N".
Device ParseDevice(const std::string& text);

// Owns the Service and the gRPC server that calls it. It serves from construction to destruction.
class Server {
 public:
  // Starts serving, or throws.
  explicit Server(const ServerOptions& options);
  // Turns health off, and gives calls in flight `drain_seconds` to finish.
  ~Server();

  // With the port that was picked.
  const std::string& address() const { return address_; }

 private:
  class SocketLock;

  // Has changes to the files of tokens and of TLS take effect.
  void WatchFiles(const ServerOptions& options);

  std::string address_;
  std::chrono::duration<double> drain_;
  shard::Leader* group_;
  std::unique_ptr<SocketLock> lock_;
  std::shared_ptr<TlsCredentials> tls_;  // null for plain text
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
  std::vector<std::unique_ptr<FileWatcher>> watchers_;
};

}  // namespace lossd
