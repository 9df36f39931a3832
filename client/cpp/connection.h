// The channels to a server, and the lease held on it.
#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "client/cpp/regions.h"

namespace lossd {

// Never reconnects: after a failure the client makes a new one. Thread-safe.
class Connection {
 public:
  // The result is safe to drop in a forked child.
  static std::shared_ptr<Connection> Open(const std::string& address, const ClientOptions& options,
                                          const Patience& patience);

  const Channel& channel() const { return channel_; }
  const std::string& address() const { return channel_.address; }
  const std::string& lease() const { return lease_id_; }
  Regions& regions() { return regions_; }

  // How many lanes a transfer may use, and the channel of each.
  int lanes() const { return lanes_; }
  const Channel& Lane(int index);
  // For a load balancer that sends each connection to another server.
  void GiveUpLanes() { lanes_ = 1; }

  // For a step or an accumulator.
  uint64_t NewId() { return ++last_id_; }
  // A failure means that the lease is gone, and all that hung on it.
  void ReleaseStep(uint64_t id) noexcept;
  void ReleaseAccumulator(uint64_t id) noexcept;

  // The weights that the server probably still has, which are named without asking first.
  bool Cached(const std::string& id) const;
  void NoteCached(const std::string& id, const std::string& replaced);
  void ForgetCached();

 private:
  Connection(const std::string& address, const ClientOptions& options, const Patience& patience);

  void Tell(void (v1::LeaseRequest::*set)(uint64_t), uint64_t id) noexcept;

  const ClientOptions options_;
  const Channel channel_;
  std::atomic<int> lanes_;
  std::atomic<uint64_t> last_id_ = 0;
  std::string lease_id_;

  std::mutex lease_mutex_;
  Stream<v1::LeaseRequest, v1::LeaseResponse> lease_;  // guarded by lease_mutex_
  bool lease_open_ = true;                             // guarded by lease_mutex_

  mutable std::mutex mutex_;
  std::map<int, Channel> other_channels_;  // guarded by mutex_
  std::set<std::string> cached_;           // guarded by mutex_
  Regions regions_;
};

}  // namespace lossd
