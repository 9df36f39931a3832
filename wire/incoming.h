// Assembles announced tensors on a device, from chunks that come in any order.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <set>

#include "kernels/spread.h"
#include "lossd/error.h"
#include "wire/mover.h"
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

// Thread-safe. Bytes that have landed are ready for any stream.
class Incoming {
 public:
  using FindRegion = std::function<std::shared_ptr<const Region>(uint64_t id)>;
  using Counter = std::shared_ptr<std::atomic<int64_t>>;

  // Allocates all tensors, and fills the inline ones. `landed` counts the bytes as they do.
  Incoming(const Announced& announced, Backend& backend, FindRegion find_region = nullptr,
           Counter landed = nullptr, const PlaceHead& place = nullptr,
           const std::set<std::string>& heads = {});

  const TensorMap& tensors() const { return tensors_; }
  int64_t landed_bytes() const { return *landed_; }
  // That of the last chunk that came by reference, or "grpc".
  const char* transport() const { return transport_; }

  void Put(const v1::Chunk& chunk, Mover& mover);

  // Ends all waits, now and later, with this error.
  void Abort(const Error& error);
  bool aborted() const;

  // Whether the tensor's first `bytes` have landed in time. An unknown name's have.
  bool WaitFor(const std::string& name, int64_t bytes, std::chrono::milliseconds time) const;
  bool WaitForAll(std::chrono::milliseconds time) const;
  // Refuses if a tensor is incomplete.
  void RequireAll() const;

 private:
  struct Progress {
    Ranges claimed;
    Ranges landed;
  };

  bool Wait(std::chrono::milliseconds time, const std::function<bool()>& done) const;

  TensorMap tensors_;
  const FindRegion find_region_;
  const Counter landed_;
  std::atomic<const char*> transport_ = "grpc";

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::map<std::string, Progress> streamed_;  // guarded by mutex_
  int64_t missing_ = 0;                       // guarded by mutex_
  std::optional<Error> failure_;              // guarded by mutex_
};

}  // namespace lossd::wire
