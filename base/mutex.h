// The project's lock: the standard library's, with the annotations that clang's -Wthread-safety
// checks. Mark all that a lock protects with ABSL_GUARDED_BY. To wait for a condition, give the
// Mutex itself to a std::condition_variable_any.
//
// absl::Mutex cannot serve, as Debian builds it. Its deadlock detector is on, so every lock takes
// one global spin lock, and a child forked while a gRPC thread holds that hangs at its first lock.
// TSan cannot see into it either. And the CUDA backend would need one more shared library.
#pragma once

#include <absl/base/thread_annotations.h>

#include <chrono>
#include <mutex>

namespace lossd {

class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  bool try_lock_for(std::chrono::milliseconds time) ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) {
    return mutex_.try_lock_for(time);
  }

 private:
  std::timed_mutex mutex_;
};

// std::lock_guard, with the annotations that libstdc++'s lacks.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : guard_(mutex) {}
  MutexLock(Mutex& mutex, std::adopt_lock_t held) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex)
      : guard_(mutex, held) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

 private:
  std::lock_guard<Mutex> guard_;
};

}  // namespace lossd
