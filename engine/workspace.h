// The limit on one device's scratch memory, and the caches that steps keep within it.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "kernels/arrays.h"
#include "lossd/executor.h"

namespace lossd {

class Sample;

// What a step keeps for its Backward. Eviction empties it.
struct Cache {
  Scratch kept;    // the keep plan's matrix
  Scratch early;   // the fp32 product of its first rows with the weight
  Scratch hidden;  // the row-chunk plan's fp32 sums
  Scratch weight;
  Scratch bias;
  std::shared_ptr<Sample> sample;  // the sampled plan's entries
  int64_t bytes = 0;
};

// Runs one call at a time. Steps may be dropped at any moment, from any thread.
class Workspace {
 public:
  explicit Workspace(int64_t limit) : limit_(limit), usable_(limit) {}

  // Runs `work` with the number of bytes that it may use. When memory runs out, it is run again
  // after evicting every cache, then with less and less.
  void Run(const Context& context, const std::function<void(int64_t)>& work);

  // For `work` to call. Evicts the oldest caches until `bytes` more fit.
  void MakeRoom(int64_t bytes);
  // For `work` to call. The cache counts until it is dropped or evicted.
  std::shared_ptr<Cache> Keep(Cache cache);

  // For `work` to call. A second stream, on which the host is served while the first computes.
  std::unique_ptr<Backend> OpenSide(Device device);

  int64_t kept_bytes() const { return *kept_bytes_; }

 private:
  struct Entry;

  // False if there is none.
  bool EvictOldest();

  const int64_t limit_;
  const std::shared_ptr<std::atomic<int64_t>> kept_bytes_ =
      std::make_shared<std::atomic<int64_t>>();

  std::timed_mutex running_;
  std::atomic<std::thread::id> runner_;
  int64_t usable_;                           // guarded by running_; below limit_ after a shortage
  void* side_stream_ = nullptr;              // guarded by running_
  int calls_since_shortage_ = 0;             // guarded by running_
  std::deque<std::weak_ptr<Entry>> caches_;  // guarded by running_; oldest first
};

}  // namespace lossd
