// The HTTP server that Prometheus scrapes.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/telemetry/families.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace lossd {

class Endpoint {
 public:
  // Serves /metrics on HOST:PORT. Refuses a malformed address, and fails with kUnavailable on one
  // that cannot be bound. `collect` runs for each scrape, perhaps for two at once.
  Endpoint(const std::string& address, std::function<void(Families&)> collect);
  // Waits for scrapes in flight.
  ~Endpoint();

  // With the port that was picked.
  const std::string& address() const { return address_; }

 private:
  std::string address_;
  std::shared_ptr<prometheus::Collectable> source_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace lossd
