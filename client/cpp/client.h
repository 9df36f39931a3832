// Computes losses on a lossd server.
#pragma once

#include "lossd/v1/service.pb.h"
#include "server/engine/executor.h"

namespace lossd {

struct ClientOptions {
  double connect_seconds = 5;
  double call_seconds = 600;  // for one Forward or Backward, transfers and retries included
};

// Weights are hashed on every call and sent only if the server lacks them. If the server has
// restarted, a call connects again and resends what was lost, even between Forward and Backward.
// Thread-safe. Steps keep the connection open for as long as they live.
class Client : public Executor {
 public:
  // `address` is HOST:PORT or unix:PATH. Connects, or throws.
  explicit Client(const std::string& address, const ClientOptions& options = {},
                  const Context& context = {});

  Result Forward(const Request& request, const Context& context) override;

  // Needs no client, and takes no lease.
  static v1::StatusResponse StatusOf(const std::string& address);

 private:
  class Session;
  class RemoteStep;

  std::shared_ptr<Session> session_;
};

}  // namespace lossd
