// The limit on one device's scratch memory, and what open steps keep within it.
#pragma once

#include <unistd.h>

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
  // Without a limit, each call brings its own.
  explicit Workspace(std::optional<int64_t> limit) : limit_(limit) {}

  // Runs `work` with the number of bytes that it may use: the limit, or else `default_bytes`. When
  // memory runs out, it is run again after evicting every plan, then with less and less.
  void Run(const EngineContext& context, int64_t default_bytes,
           const std::function<void(int64_t)>& work);

  bool has_limit() const { return limit_.has_value(); }

  // For `work` to call. Evicts the oldest plans until `bytes` more fit.
  void MakeRoom(int64_t bytes);
  // For `work` to call. The plan's `bytes` count until the slot is dropped or evicted. They may
  // exceed the workspace by `borrowed`, the room of gradients that do not exist yet.
  std::shared_ptr<PlanSlot> Keep(std::shared_ptr<Plan> plan, int64_t bytes, int64_t borrowed);

  // For `work` to call. A plan that bets on equal upstream gradients says when it has lost, and the
  // next steps then do not bet.
  void NoteLostBet();
  bool MayBet() const;

  // For `work` to call. A second stream, on which the host is served while the first computes.
  std::unique_ptr<Backend> OpenSide(Device device);

  int64_t kept_bytes() const { return *kept_bytes_; }

 private:
  struct Entry;

  // False if there is none.
  bool EvictOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(running_);
  // Throws unless this thread is inside Run. The compiler cannot follow the lock into `work`.
  void RequireRunning() const ABSL_ASSERT_EXCLUSIVE_LOCK(running_);

  const std::optional<int64_t> limit_;
  const std::shared_ptr<std::atomic<int64_t>> kept_bytes_ =
      std::make_shared<std::atomic<int64_t>>();

  Mutex running_;
  std::atomic<std::thread::id> runner_;                       // the thread that holds running_
  std::atomic<pid_t> process_ = getpid();                     // that last held it
  int64_t usable_ ABSL_GUARDED_BY(running_) = 0;              // by the call that is running
  std::optional<int64_t> ceiling_ ABSL_GUARDED_BY(running_);  // on that, after a shortage
  int calls_without_bets_ ABSL_GUARDED_BY(running_) = 0;      // still to come
  void* side_stream_ ABSL_GUARDED_BY(running_) = nullptr;
  int calls_since_shortage_ ABSL_GUARDED_BY(running_) = 0;
  std::deque<std::weak_ptr<Entry>> entries_ ABSL_GUARDED_BY(running_);  // oldest first
};

}  // namespace lossd
