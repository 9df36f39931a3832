// The limit on one device's scratch memory, and what open steps keep within it.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "base/mutex.h"
#include "engine/context.h"

namespace lossd {

class Plan;

// Where a step's Plan waits for its Backward. Eviction destroys the plan, and with it what it
// keeps.
using PlanSlot = std::shared_ptr<Plan>;

// Runs one call at a time. Steps may be dropped at any moment, from any thread.
class Workspace {
 public:
  explicit Workspace(int64_t limit) : limit_(limit), usable_(limit) {}

  // Runs `work` with the number of bytes that it may use. When memory runs out, it is run again
  // after evicting every plan, then with less and less.
  void Run(const EngineContext& context, const std::function<void(int64_t)>& work);

  // For `work` to call. Evicts the oldest plans until `bytes` more fit.
  void MakeRoom(int64_t bytes);
  // For `work` to call. The plan's `bytes` count until the slot is dropped or evicted.
  std::shared_ptr<PlanSlot> Keep(std::shared_ptr<Plan> plan, int64_t bytes);

  // For `work` to call. A second stream, on which the host is served while the first computes.
  std::unique_ptr<Backend> OpenSide(Device device);

  int64_t kept_bytes() const { return *kept_bytes_; }

 private:
  struct Entry;

  // False if there is none.
  bool EvictOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(running_);
  // Throws unless this thread is inside Run. The compiler cannot follow the lock into `work`.
  void RequireRunning() const ABSL_ASSERT_EXCLUSIVE_LOCK(running_);

  const int64_t limit_;
  const std::shared_ptr<std::atomic<int64_t>> kept_bytes_ =
      std::make_shared<std::atomic<int64_t>>();

  Mutex running_;
  std::atomic<std::thread::id> runner_;       // the thread that holds running_
  int64_t usable_ ABSL_GUARDED_BY(running_);  // below limit_ after a shortage
  void* side_stream_ ABSL_GUARDED_BY(running_) = nullptr;
  int calls_since_shortage_ ABSL_GUARDED_BY(running_) = 0;
  std::deque<std::weak_ptr<Entry>> entries_ ABSL_GUARDED_BY(running_);  // oldest first
};

}  // namespace lossd
