// A thread that computes on a device, with its own stream and workspace.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <thread>

#include "base/mutex.h"
#include "engine/runner.h"
#include "kernels/pending_work.h"
#include "server/store/tenant.h"

namespace lossd {

// Runs the jobs that handler threads bring, one at a time. Tenants are served round-robin, and each
// one's jobs in order of arrival. After kIdleSecondsBeforeTrim without a job, it gives cached
// memory back to the system. Owned by ServerState. Thread-safe.
class Worker {
 public:
  using Job = std::function<void(StepRunner&, const Placement&)>;

  Worker(Device device, int64_t workspace_bytes, Allocator* allocator);
  ~Worker();

  // Returns when `job` has enqueued its device work. If `job` throws, waits for that work and
  // rethrows. A job that has not begun is withdrawn when `cancelled` returns true.
  PendingWork Run(Tenant tenant, const Job& job, const std::function<bool()>& cancelled);

  // Says that memory was freed outside a job, so that it is given back too.
  void NoteFreed();

  const StepRunner& engine() const { return engine_; }
  int64_t queued() const { return queued_; }

 private:
  using Task = std::packaged_task<std::shared_ptr<const Event>()>;

  void Loop();
  // An empty task if it is time to trim, and nothing once the worker is stopping.
  std::optional<Task> WaitForTask();
  Task* Next() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Withdraw(Tenant tenant, Task* task);

  const Placement placement_;
  StepRunner engine_;
  Mutex mutex_;
  std::condition_variable_any changed_;
  std::map<Tenant, std::deque<Task*>> tasks_ ABSL_GUARDED_BY(mutex_);  // no queue is empty
  Tenant last_served_ ABSL_GUARDED_BY(mutex_) = kEveryone;
  std::atomic<int64_t> queued_ = 0;             // written under mutex_
  bool dirty_ ABSL_GUARDED_BY(mutex_) = false;  // there may be memory to give back
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace lossd
