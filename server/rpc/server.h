// A running server: the service, health and reflection on one address.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "kernels/memory.h"

namespace grpc {
class Server;
}

namespace lossd {

class Service;

inline constexpr const char* kDefaultAddress = "127.0.0.1:50051";

struct ServerOptions {
  std::string listen = kDefaultAddress;  // HOST:PORT, where port 0 picks a free one, or unix:PATH
  bool insecure = false;                 // allows a host other than loopback
  Device device = {};
  std::optional<int64_t> workspace_bytes = {};  // half the GPU, or at most 5 GiB of host memory
  std::function<void()> on_fatal = [] {};       // the device has failed; health is already off
};

// Reads "auto", "cpu", "cuda" or "cuda:N".
Device ParseDevice(const std::string& text);

class Server {
 public:
  // Starts serving, or throws.
  explicit Server(const ServerOptions& options);
  // Turns health off, and gives calls in flight ten seconds to finish.
  ~Server();

  // With the port that was picked.
  const std::string& address() const { return address_; }

 private:
  class SocketLock;

  std::string address_;
  std::unique_ptr<SocketLock> lock_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace lossd
