// The server's memory as the client maps it, and the probe that decides whether it can.
#pragma once

#include <list>
#include <mutex>

#include "client/cpp/stream.h"
#include "wire/region.h"

namespace lossd {

struct Mapping {
  Device device;
  // First, so that the client unmaps before the server frees.
  std::unique_ptr<Stream<v1::ShareRequest, v1::ShareResponse>> stream;
  std::shared_ptr<const wire::Region> region;
};

// A lease's regions. Each serves one call at a time. Thread-safe.
class Regions {
 public:
  // Both outlive this.
  Regions(const Channel& channel, const std::string& lease, Transport wanted)
      : channel_(channel), lease_(lease), wanted_(wanted) {}

  // Never kAuto. Probes on a device's first use, and throws the cause if a forced one fails.
  Transport TransportFor(Device device, const Patience& patience);

  // Null if the transport is gRPC, or was not forced and the server is short of memory.
  std::unique_ptr<Mapping> Borrow(Device device, int64_t bytes, const Patience& patience);
  // Only after a call that succeeded: the server may still write to any other's region.
  void Return(std::unique_ptr<Mapping> mapping);

 private:
  std::unique_ptr<Mapping> Map(Transport transport, Device device, int64_t bytes,
                               const Patience& patience) const;

  const Channel& channel_;
  const std::string& lease_;
  const Transport wanted_;
  std::mutex mutex_;
  std::map<Device, Transport> transports_;    // guarded by mutex_
  std::list<std::unique_ptr<Mapping>> idle_;  // guarded by mutex_; smallest first
};

}  // namespace lossd
