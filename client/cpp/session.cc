#include "client/cpp/session.h"

#include <random>
#include <thread>

namespace lossd {
namespace {

constexpr int kMostFailures = 5;
// A longer overload probably comes from the caller's own open steps, which waiting cannot end.
constexpr Seconds kLongestOverload(60);
constexpr Seconds kLongestPause(0.25);
constexpr size_t kMostAddresses = 64;

// Sleeps for a random part of `pause`, so that ranks do not come back together, and doubles it.
void BackOff(Seconds& pause, const Context& context) {
  std::random_device random;
  const auto end =
      std::chrono::steady_clock::now() + pause * std::uniform_real_distribution<>(0.5, 1)(random);
  while (std::chrono::steady_clock::now() < end) {
    context.CheckInterrupt();
    std::this_thread::sleep_for(std::min(pause / 2, Seconds(0.02)));
  }
  pause = std::min(2 * pause, kLongestPause);
}

ClientOptions Checked(ClientOptions options) {
  if (options.connections < 1 || options.connections > 64) {
    Refuse("connections: got {}, want 1 to 64", options.connections);
  }
  return options;
}

// Whether another replica might succeed where this one failed.
bool IsReplicaFailure(const Error& error) {
  return error.code() == Code::kUnavailable || error.code() == Code::kDeadlineExceeded ||
         error.code() == Code::kDataLoss || error.code() == Code::kResourceExhausted ||
         error.reason() == Reason::kTransportUnusable;
}

bool IsDraining(const Error& error) { return dynamic_cast<const Draining*>(&error) != nullptr; }

}  // namespace

Session::Session(const std::string& addresses, ClientOptions options, ChannelSettings settings,
                 const Context& context)
    : replicas_(addresses, options.rank),
      options_(Checked(std::move(options))),
      first_device_(context.placement.device),
      settings_(std::move(settings)) {
  // With a short `call_seconds`, each replica still gets its time.
  const Seconds each(options_.connect_seconds + options_.call_seconds);
  connection_ = OpenAny({each * replicas_.InOrder().size(), context});
  replicas_.Prefer(connection_->address());
  // Starting a GPU can take longer than connecting may.
  connection_->regions().TransportFor(first_device_, DeadlineFor(context));
}

ChannelSettings Session::settings() const {
  const MutexLock lock(mutex_);
  return settings_;
}

std::shared_ptr<Connection> Session::Open(const std::string& address, const Deadline& deadline) {
  const auto open = [&](const ChannelSettings& with) {
    return Connection::Open(address, options_, with,
                            deadline.AtMost(Seconds(options_.connect_seconds)));
  };
  const ChannelSettings known = settings();
  try {
    return open(known);
  } catch (const Error& error) {
    // A failed handshake looks like an absent server.
    const auto renewed =
        error.code() == Code::kUnavailable && !IsDraining(error) ? known.Renewed() : std::nullopt;
    if (!renewed) throw;
    std::shared_ptr<Connection> opened = open(*renewed);
    const MutexLock lock(mutex_);
    settings_ = *renewed;
    return opened;
  }
}

std::shared_ptr<Connection> Session::OpenAny(const Deadline& deadline) {
  std::string causes;
  bool draining = false;
  for (const std::string& address : replicas_.InOrder()) {
    try {
      auto opened = Open(address, deadline);
      if (!replicas_.several()) return opened;
      // A replica that a forced transport cannot reach is of no use.
      opened->regions().TransportFor(first_device_,
                                     deadline.AtMost(Seconds(options_.call_seconds)));
      return opened;
    } catch (const Error& error) {
      if (!replicas_.several() || !IsReplicaFailure(error)) throw;
      replicas_.Avoid(address);
      if (deadline.expired()) throw;
      causes += fmt::format("\n  {}: {}", address, error.what());
      draining = draining || IsDraining(error);
    }
  }
  const std::string message = "no replica can be used:" + causes;
  if (draining) throw Draining(message);
  throw Error(Code::kUnavailable, message);
}

std::shared_ptr<Connection> Session::connection() const {
  RefuseIfForked();
  const MutexLock lock(mutex_);
  return connection_;
}

std::shared_ptr<Connection> Session::Connected(const Deadline& deadline) {
  Deadline waiting = deadline.AtMost(Seconds(options_.reconnect_seconds));
  for (Seconds pause(0.02);; BackOff(pause, deadline.context)) {
    std::shared_ptr<Connection> current = connection();
    // A sum's next term must be computed where the sum is. That Backward then takes the sum away.
    if (current && (!current->draining() || current->sums > 0)) return current;
    if (current) replicas_.Avoid(current->address());
    try {
      // Even its own address is worth a try, as a balancer may lead that to another server.
      const std::shared_ptr<Connection> opened = OpenAny(deadline);
      const MutexLock lock(mutex_);
      if (!connection_ || connection_ == current) connection_ = opened;
      replicas_.Prefer(connection_->address());
      return connection_;
    } catch (const Error& error) {
      // With nowhere else to go: the draining server takes work until the lease holds nothing.
      if (current && error.code() != Code::kCancelled) return current;
      if (IsDraining(error)) waiting = deadline.AtMost(Seconds(options_.reconnect_seconds));
      const bool in_time = std::chrono::system_clock::now() + 2 * pause < waiting.time;
      if (error.code() != Code::kUnavailable || !in_time) throw;
    }
  }
}

void Session::WithRetries(const Deadline& deadline, const Attempt& attempt,
                          std::shared_ptr<Connection> preferred) {
  std::optional<Deadline> overload;
  Seconds pause(0.002);
  for (int failures = 0;;) {
    const std::shared_ptr<Connection> connection = preferred ? preferred : Connected(deadline);
    try {
      connection->lease().Flush(deadline);
      return attempt(connection);
    } catch (const Draining&) {
      // No failure, and a drain has an end. The lease stays open for other threads' calls.
      preferred = nullptr;
      BackOff(pause, deadline.context);
      if (deadline.expired()) throw;
    } catch (const Error& error) {
      if (error.overloaded()) {
        if (!overload) overload = deadline.AtMost(kLongestOverload);
        BackOff(pause, deadline.context);
        if (overload->expired()) throw;
        continue;
      }
      const bool missing = error.code() == Code::kNotFound;
      // The client holds no copy of these, so it cannot send them again.
      if (error.reason() == Reason::kNamedHeadNotFound ||
          error.reason() == Reason::kAccumulatorNotFound)
        throw;
      const bool failed = error.code() == Code::kUnavailable ||
                          (error.code() == Code::kDataLoss && replicas_.several());
      if (!missing && !failed) throw;
      connection->ForgetCached();
      if (failed || error.reason() == Reason::kLeaseNotFound) {
        preferred = nullptr;
        connection->failed = true;
        const MutexLock lock(mutex_);
        if (connection_ == connection) {
          if (failed) replicas_.Avoid(connection->address());
          connection_.reset();
        }
      }
      if (++failures == kMostFailures) throw;
    }
  }
}

Device Session::MovingDevice(Device tensors) const {
  return tensors.is_cpu() && options_.transport == Transport::kCudaIpc ? first_device_ : tensors;
}

std::string Session::ExchangeWeightId(const void* address, const std::string& id) {
  const MutexLock lock(mutex_);
  if (last_ids_.size() > kMostAddresses) last_ids_.clear();
  return std::exchange(last_ids_[address], id);
}

std::string Session::ExchangeNamedId(const std::string& name, const std::string& id) {
  const MutexLock lock(mutex_);
  return std::exchange(named_ids_[name], id);
}

std::string Session::NamedId(const std::string& name) const {
  RefuseIfForked();
  const MutexLock lock(mutex_);
  return named_ids_.contains(name) ? named_ids_.at(name) : "";
}

}  // namespace lossd
