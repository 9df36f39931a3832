// The channels to a server, and the lease held on it.
#pragma once

#include <atomic>
#include <set>

#include "base/mutex.h"
#include "client/cpp/lease.h"
#include "client/cpp/regions.h"

namespace lossd {

// Lives as long as its lease, and never reconnects: after a failure the Session makes a new one.
// The Session shares it with the steps and sums that are held under the lease. Thread-safe.
class Connection {
 public:
  // The result is safe to drop in a forked child.
  static std::shared_ptr<Connection> Open(const std::string& address, const ClientOptions& options,
                                          const ChannelSettings& settings,
                                          const Deadline& deadline);

  const Channel& channel() const { return channel_; }
  const std::string& address() const { return channel_.address; }
  ClientLease& lease() { return lease_; }
  Regions& regions() { return regions_; }
  // Whether the server has said that it is shutting down.
  bool draining() const { return channel_.draining; }

  // How many lanes a transfer may use, and the channel of each.
  int lanes() const { return lanes_; }
  const Channel& Lane(int index);
  // For a load balancer that sends each connection to another server.
  void DisableLanes() { lanes_ = 1; }

  // For a step or an accumulator.
  uint64_t NewId() { return ++last_id_; }

  // Whether the server probably still has a weight, so that a call can name it without a PutHead.
  bool Cached(const std::string& id) const;
  void NoteCached(const std::string& id, const std::string& replaced);
  void ForgetCached();

  // The Session has given it up, though its lease may still be open.
  std::atomic<bool> failed = false;
  // The accumulators under this lease that have terms.
  std::atomic<int> sums = 0;

 private:
  Connection(const std::string& address, const ClientOptions& options, ChannelSettings settings,
             const Deadline& deadline);

  const ChannelSettings settings_;
  const Channel channel_;
  ClientLease lease_;
  std::atomic<int> lanes_;
  std::atomic<uint64_t> last_id_ = 0;

  mutable Mutex mutex_;
  std::map<int, Channel> other_channels_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> cached_ ABSL_GUARDED_BY(mutex_);
  Regions regions_;
};

}  // namespace lossd
