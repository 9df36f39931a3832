// What a client and its steps share: the current connection, and when to try again.
#pragma once

#include "client/cpp/connection.h"
#include "client/cpp/replicas.h"

namespace lossd {

// Thread-safe.
class Session {
 public:
  using Attempt = std::function<void(const std::shared_ptr<Connection>&)>;

  // Connects, and probes the transports for the context's device.
  Session(const std::string& addresses, ClientOptions options, const Context& context);

  const ClientOptions& options() const { return options_; }
  Replicas& replicas() { return replicas_; }
  Patience PatienceFor(const Context& context) const {
    return {Seconds(options_.call_seconds), context};
  }

  // Runs `attempt` again if the server was busy, went away, or lost what the client can resend.
  // The next connection may be to another replica.
  void Retrying(const Patience& patience, const Attempt& attempt);
  // Null while the server is away.
  std::shared_ptr<Connection> connection() const;

  // The device that copies a call's tensors. Forced CUDA IPC needs a GPU even for the host's.
  Device MovingDevice(Device tensors) const;

  // Notes that a trained weight at `address` now has `id`, and returns the id it had before.
  std::string Exchange(const void* address, const std::string& id);

  std::atomic<int64_t> sent = 0;
  std::atomic<int64_t> received = 0;

 private:
  std::shared_ptr<Connection> OpenAny(const Patience& patience);
  std::shared_ptr<Connection> Connected(const Patience& patience);

  Replicas replicas_;
  const ClientOptions options_;
  const Device first_device_;
  mutable std::mutex mutex_;
  std::shared_ptr<Connection> connection_;       // guarded by mutex_
  std::map<const void*, std::string> last_ids_;  // guarded by mutex_
};

}  // namespace lossd
