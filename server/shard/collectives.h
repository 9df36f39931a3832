// The library that moves tensors between ranks: NCCL for GPUs, Gloo for CPUs.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "server/shard/options.h"

namespace lossd::shard {

// For one thread at a time, with the device current. NCCL only enqueues, and Gloo waits. After a
// failure it is of no further use.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // From rank 0.
  virtual void Broadcast(void* data, int64_t bytes) = 0;
  virtual void AllGather(void* own, void* all, int64_t bytes_each) = 0;
  // Into rank 0's numbers. The others' are undefined afterwards.
  virtual void Sum(std::span<float> numbers) = 0;
  virtual void Send(void* data, int64_t bytes, int to) = 0;
  virtual void Receive(void* data, int64_t bytes, int from) = 0;
};

// An all-gather of short texts over the control links, for the libraries' own rendezvous.
using Exchange = std::function<std::vector<std::string>(const std::string&)>;

std::unique_ptr<Collectives> OpenNccl(const Options& options, void* stream,
                                      const Exchange& exchange);
// `host` is the address at which the others reach this rank.
std::unique_ptr<Collectives> OpenGloo(const Options& options, const std::string& host,
                                      const Exchange& exchange);

// What liblossd_gloo.so exports, as `lossd_gloo_plugin`.
struct GlooPlugin {
  // OpenGloo. The caller owns the result.
  Collectives* (*open)(const Options&, const std::string& host, const Exchange&);
};

}  // namespace lossd::shard
