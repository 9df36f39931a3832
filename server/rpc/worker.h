// A thread that computes on a device, with its own stream and workspace.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "engine/runner.h"
#include "kernels/awaited.h"
#include "server/store/named_heads.h"

namespace lossd {

// Tenants take turns, and each one's jobs run in order of arrival. Cached memory goes back to the
// system when nothing has happened for a while.
class Worker {
 public:
  using Job = std::function<void(StepRunner&, const Placement&)>;

  Worker(Device device, int64_t workspace_bytes, Allocator* allocator);
  ~Worker();

  // Throws what `job` threw, once the device is done with it. A job that has not begun is withdrawn
  // when `cancelled` returns true.
  Awaited Run(Tenant tenant, const Job& job, const std::function<bool()>& cancelled);

  // Says that memory was freed outside a job, so that it is given back too.
  void NoteFreed();

  const StepRunner& engine() const { return engine_; }
  int64_t queued() const { return queued_; }

 private:
  using Task = std::packaged_task<std::shared_ptr<const Event>()>;

  void Loop();
  Task* Next();
  bool Withdraw(Tenant tenant, Task* task);

  const Placement placement_;
  StepRunner engine_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Tenant, std::deque<Task*>> tasks_;  // guarded by mutex_; no queue is empty
  Tenant last_served_ = kEveryone;             // guarded by mutex_
  std::atomic<int64_t> queued_ = 0;            // written under mutex_
  bool dirty_ = false;                         // guarded by mutex_
  bool stopping_ = false;                      // guarded by mutex_
  std::thread thread_;
};

}  // namespace lossd
