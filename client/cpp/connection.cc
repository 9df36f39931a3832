#include "client/cpp/connection.h"

namespace lossd {
namespace {

constexpr size_t kMostCached = 16;

}  // namespace

std::shared_ptr<Connection> Connection::Open(const std::string& address,
                                             const ClientOptions& options,
                                             const ChannelSettings& settings,
                                             const Deadline& deadline) {
  return {new Connection(address, options, settings, deadline), [](Connection* connection) {
            if (!Forked()) delete connection;
          }};
}

Connection::Connection(const std::string& address, const ClientOptions& options,
                       ChannelSettings settings, const Deadline& deadline)
    : settings_(std::move(settings)),
      channel_(address, settings_),
      lease_(channel_, deadline),
      lanes_(options.connections),
      regions_(channel_, lease_.id(), options.transport) {}

const Channel& Connection::Lane(int index) {
  if (index == 0) return channel_;
  const MutexLock lock(mutex_);
  return other_channels_.try_emplace(index, channel_.address, settings_).first->second;
}

bool Connection::Cached(const std::string& id) const {
  const MutexLock lock(mutex_);
  return cached_.contains(id);
}

void Connection::NoteCached(const std::string& id, const std::string& replaced) {
  const MutexLock lock(mutex_);
  if (cached_.size() >= kMostCached) cached_.clear();
  cached_.erase(replaced);
  cached_.insert(id);
}

void Connection::ForgetCached() {
  const MutexLock lock(mutex_);
  cached_.clear();
}

}  // namespace lossd
