// Which of the leader's threads uses the group next.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>

#include "base/mutex.h"
#include "server/shard/options.h"

namespace lossd::shard {

// A lock whose waiters are of two kinds, each served in order of arrival. A pass, Forward or
// Backward, may take long. Everything else is brief, but a matrix moves in hundreds of pieces, as
// they come from the network, and must not wait for a pass before each. So the kinds alternate: one
// pass, then brief commands for as long as they keep coming, but for at most two seconds. Owned by
// the CommandQueue. Thread-safe.
class Turns {
 public:
  enum class Kind { kPass, kBrief };

  // Returns when it is the caller's turn. `check` is polled meanwhile, and may throw.
  void Begin(Kind kind, const std::function<void()>& check);
  void End();

  // Holds passes back for the next piece of a matrix, after one of `bytes`. How long depends on the
  // bytes, so that a slow or stalled client cannot keep the group idle.
  void ExpectMore(uint64_t matrix, int64_t bytes);
  void ExpectNoMore(uint64_t matrix);

 private:
  bool PassIsNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::condition_variable_any changed_;
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t tickets_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<uint64_t> passes_ ABSL_GUARDED_BY(mutex_);  // the tickets that wait
  std::deque<uint64_t> briefs_ ABSL_GUARDED_BY(mutex_);
  // When the first of `passes_` began to wait for something other than a pass.
  Clock::time_point held_since_ ABSL_GUARDED_BY(mutex_);
  Kind last_ ABSL_GUARDED_BY(mutex_) = Kind::kBrief;
  std::map<uint64_t, Clock::time_point> expected_until_ ABSL_GUARDED_BY(mutex_);  // by matrix
};

}  // namespace lossd::shard
