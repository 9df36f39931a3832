// Assembles announced tensors on a device, from chunks that come in any order.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <set>

#include "base/mutex.h"
#include "kernels/spread.h"
#include "lossd/error.h"
#include "wire/copier.h"
#include "wire/region.h"
#include "wire/tensors.h"

namespace lossd::wire {

// Disjoint ranges, joined where they touch.
class Ranges {
 public:
  // False, and no change, if it overlaps another.
  bool Add(int64_t begin, int64_t end);
  // The end of the one that starts at 0.
  int64_t prefix() const;
  size_t size() const { return ends_.size(); }

 private:
  std::map<int64_t, int64_t> ends_;  // by beginning
};

using Announced = std::map<std::string, const v1::Tensor*>;
Announced AllOf(const Tensors& tensors);

// The sum of their sizes. Refuses a malformed announcement.
int64_t DeclaredBytes(const Announced& announced);

// The receiving end of one call's tensors. A chunk's bytes are first claimed, which refuses any
// that come twice, then copied outside the lock, and then count as landed. Landed bytes are ready
// for any device stream. The call owns it, and shares it with its lanes. Thread-safe.
class Incoming {
 public:
  using FindRegion = std::function<std::shared_ptr<const Region>(uint64_t id)>;
  using Counter = std::shared_ptr<std::atomic<int64_t>>;

  // Allocates all tensors, and fills the inline ones. `landed` counts the bytes that have landed.
  // If `place` is set, it allocates the tensors that are named in `heads`.
  Incoming(const Announced& announced, Backend& backend, FindRegion find_region = nullptr,
           Counter landed = nullptr, const PlaceHead& place = nullptr,
           const std::set<std::string>& heads = {});

  const TensorMap& tensors() const { return tensors_; }
  int64_t landed_bytes() const { return *landed_; }
  // The transport of the last chunk that came through a region, or "grpc" if none did.
  const char* transport() const { return transport_; }

  void Put(const v1::Chunk& chunk, Copier& copier);

  // Ends all waits, now and later, with this error.
  void Abort(const Error& error);
  bool aborted() const;

  // Whether the tensor's first `bytes` land within `time`. True for one that is not streamed.
  bool WaitFor(const std::string& name, int64_t bytes, std::chrono::milliseconds time) const;
  bool WaitForAll(std::chrono::milliseconds time) const;
  // Refuses if a tensor is incomplete.
  void RequireAll() const;

 private:
  struct Progress {
    Ranges claimed;
    Ranges landed;
  };

  // Checks a chunk of this many bytes, reserves its range, and returns its offset.
  uint64_t Claim(const v1::Chunk& chunk, uint64_t bytes);
  // Calls `done` with mutex_ held.
  bool Wait(std::chrono::milliseconds time, const std::function<bool()>& done) const;

  TensorMap tensors_;
  const FindRegion find_region_;
  const Counter landed_;
  std::atomic<const char*> transport_ = "grpc";

  mutable Mutex mutex_;
  mutable std::condition_variable_any changed_;
  std::map<std::string, Progress> streamed_ ABSL_GUARDED_BY(mutex_);
  int64_t missing_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Error> failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd::wire
