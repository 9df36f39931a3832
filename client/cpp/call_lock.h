// A lock that is held for the length of a call to a server.
#pragma once

#include <atomic>
#include <thread>

#include "base/mutex.h"
#include "client/cpp/stream.h"

namespace lossd {

// Makes threads use a step or a sum one at a time. Unlike the wait for a plain Mutex, this one can
// be interrupted, and a signal handler that runs inside the holder's call gets an error.
class CallLock {
 public:
  class Held {
   public:
    ABSL_NO_THREAD_SAFETY_ANALYSIS Held(CallLock& lock, const Context& context) : lock_(lock) {
      RefuseIfForked();
      if (lock_.holder_ == std::this_thread::get_id()) {
        Fail(Code::kFailedPrecondition, "lossd was called from a signal handler during a call");
      }
      while (!lock_.mutex_.try_lock_for(kInterruptPoll)) context.CheckInterrupt();
      lock_.holder_ = std::this_thread::get_id();
    }
    Held(const Held&) = delete;
    Held& operator=(const Held&) = delete;
    ABSL_NO_THREAD_SAFETY_ANALYSIS ~Held() {
      lock_.holder_ = std::thread::id();
      lock_.mutex_.unlock();
    }

   private:
    CallLock& lock_;
  };

 private:
  Mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

}  // namespace lossd
