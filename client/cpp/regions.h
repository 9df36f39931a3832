// The server's memory as the client maps it, and the probe that decides whether it can.
#pragma once

#include <list>

#include "base/mutex.h"
#include "client/cpp/stream.h"
#include "wire/region.h"

namespace lossd {

// A mapped region, and the Share stream that keeps it alive on the server.
struct Mapping {
  Device device;
  // First, so that the client unmaps before the server frees.
  std::unique_ptr<Stream<v1::ShareRequest, v1::ShareResponse>> stream;
  std::shared_ptr<const wire::Region> region;
};

// A pool of a lease's regions. Each is either idle here, or borrowed by one call. Owned by the
// Connection. Thread-safe.
class Regions {
 public:
  // Both outlive this.
  Regions(const Channel& channel, const std::string& lease, Transport wanted)
      : channel_(channel), lease_(lease), wanted_(wanted) {}

  // Never kAuto. Probes on a device's first use, and throws the cause if a forced one fails.
  Transport TransportFor(Device device, const Deadline& deadline);

  // Null if the transport is gRPC, or was not forced and no region of this size can be made.
  std::unique_ptr<Mapping> Borrow(Device device, int64_t bytes, const Deadline& deadline);
  // Only after a call that succeeded. After a failure the server may still be writing to the
  // region, so drop it instead.
  void Return(std::unique_ptr<Mapping> mapping);

 private:
  std::unique_ptr<Mapping> Map(Transport transport, Device device, int64_t bytes,
                               const Deadline& deadline) const;
  // Null if the handover was broken off, as when either side has stalled.
  std::unique_ptr<Mapping> TryToMap(Transport transport, Device device, int64_t bytes,
                                    const Deadline& deadline) const;

  const Channel& channel_;
  const std::string& lease_;
  const Transport wanted_;
  Mutex mutex_;
  std::map<Device, Transport> transports_ ABSL_GUARDED_BY(mutex_);
  std::list<std::unique_ptr<Mapping>> idle_ ABSL_GUARDED_BY(mutex_);  // smallest first
};

}  // namespace lossd
