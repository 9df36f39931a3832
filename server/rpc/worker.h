// The one thread that computes on a device.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "kernels/backend.h"

namespace lossd {

// Runs jobs in order of arrival, and gives cached memory back to the system when idle.
class Worker {
 public:
  explicit Worker(Device device);
  ~Worker();

  // Returns when `job` and all it has queued on the device have finished, and throws what it threw.
  void Run(const std::function<void(const Placement&)>& job);

  // Says that memory was freed outside a job, so that it is given back too.
  void NoteFreed();

 private:
  void Loop();

  const Placement placement_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> jobs_;  // guarded by mutex_
  bool dirty_ = false;                           // guarded by mutex_
  bool stopping_ = false;                        // guarded by mutex_
  std::thread thread_;
};

}  // namespace lossd
