// What a client and its steps share: the current connection, and when to try again.
#pragma once

#include "base/mutex.h"
#include "client/cpp/connection.h"
#include "client/cpp/replicas.h"

namespace lossd {

// It is either connected, or has dropped a failed Connection, in which case the next call opens a
// new one. It leaves a draining server too, as soon as it has no sum there and finds another. Steps
// and sums keep their own Connection. A Client and its steps share ownership, so a step may outlive
// its client. Thread-safe.
class Session {
 public:
  using Attempt = std::function<void(const std::shared_ptr<Connection>&)>;

  // Connects, and probes the transports for the context's device.
  Session(const std::string& addresses, ClientOptions options, ChannelSettings settings,
          const Context& context);

  const ClientOptions& options() const { return options_; }
  ChannelSettings settings() const;
  Replicas& replicas() { return replicas_; }
  Deadline DeadlineFor(const Context& context) const {
    return {Seconds(options_.call_seconds), context};
  }

  // Runs `attempt` again if the server was busy, went away, or lost what the client can resend.
  // The next connection may be to another replica. Attempts use `preferred`, if given, until it
  // fails: the connection that holds the call's step or sum.
  void WithRetries(const Deadline& deadline, const Attempt& attempt,
                   std::shared_ptr<Connection> preferred = nullptr);
  // Null while the server is away.
  std::shared_ptr<Connection> connection() const;

  // The device that copies a call's tensors. Forced CUDA IPC needs a GPU even for the host's.
  Device MovingDevice(Device tensors) const;

  // Notes that a trained weight at `address` now has `id`, and returns the id it had before.
  std::string ExchangeWeightId(const void* address, const std::string& id);
  // The same for the content of a named head. A name that has not been seen has the id "".
  std::string ExchangeNamedId(const std::string& name, const std::string& id);
  std::string NamedId(const std::string& name) const;

  std::atomic<int64_t> sent = 0;
  std::atomic<int64_t> received = 0;

 private:
  // With the settings that last worked, and failing that with the TLS files as they are now.
  std::shared_ptr<Connection> Open(const std::string& address, const Deadline& deadline);
  // Tries each replica once.
  std::shared_ptr<Connection> OpenAny(const Deadline& deadline);
  // The connection for new work: the current one, or a new one, for which it tries for
  // `reconnect_seconds`. That time starts only once no server is draining.
  std::shared_ptr<Connection> Connected(const Deadline& deadline);

  Replicas replicas_;
  const ClientOptions options_;
  const Device first_device_;
  mutable Mutex mutex_;
  ChannelSettings settings_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);
  std::map<const void*, std::string> last_ids_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::string> named_ids_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
