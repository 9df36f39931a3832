// Everything that a server's calls share.
#pragma once

#include <atomic>
#include <chrono>

#include "kernels/spread.h"
#include "server/rpc/access.h"
#include "server/rpc/activity.h"
#include "server/rpc/deadlocks.h"
#include "server/rpc/options.h"
#include "server/rpc/shard_rendezvous.h"
#include "server/rpc/worker.h"
#include "server/store/leases.h"

namespace lossd {

// The stores, the limits, the workers and the telemetry. Owned by the Service, and outlives every
// call. Each part is thread-safe by itself.
class ServerState {
 public:
  // Loads the heads of --head. `folder` is that of the server's Unix socket, or empty.
  ServerState(const ServerOptions& options, std::string folder);

  Worker& WorkerOf(const OpenStep& open) { return open.express ? express : worker; }
  // Spreads a head over the ranks. Null if the server is not sharded.
  PlaceHead HeadPlacer() const;
  // For when a call or a step has ended: evicts the weights that it pinned if the cache is over its
  // limit, and has the freed memory given back once the server is idle.
  void Reclaim();

  // Puts new tokens in force, and drops the named heads of the tenants that are gone. Returns
  // whether anything has changed.
  bool ReplaceTokens(const std::vector<Token>& tokens);

  // Adds a step to a run's training metrics.
  void Observe(const std::string& run, const v1::Training& training, const Origin& origin);
  // What a tenant may see; with kEveryone, all.
  v1::StatusResponse Describe(Tenant tenant);

  const Device device;
  Allocator* const allocator;
  shard::Leader* const group;  // null if the server is not sharded
  const std::string socket_folder;
  const Capacity capacity;
  Access access;
  Admission admission;
  NamedHeads named_heads;
  HeadCache cache;
  Leases leases;
  ShardRendezvous shards;
  Deadlocks deadlocks{admission, leases};
  Worker worker;
  Worker express;  // for small requests, so that they never wait behind a huge one
  Activity activity;
  std::atomic<bool> healthy = true;  // false for good after a fatal device error

 private:
  void LoadHeads(const std::vector<std::string>& specs);

  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  // A scrape can call Describe before the constructor of `telemetry` has returned.
  std::atomic<bool> telemetry_ready_ = false;

 public:
  Telemetry telemetry;  // last, as its scrapes call Describe, which reads all the rest
};

void FillHead(const Head& head, v1::Head& message);

}  // namespace lossd
