#include "server/rpc/worker.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "lossd/error.h"

namespace lossd {
namespace {

constexpr auto kIdleBeforeTrim = std::chrono::seconds(kIdleSecondsBeforeTrim);

}  // namespace

Worker::Worker(Device device, int64_t workspace_bytes, Allocator* allocator)
    : placement_{device, CreateStream(device), allocator},
      engine_(workspace_bytes),
      thread_([this] { Loop(); }) {}

Worker::~Worker() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

PendingWork Worker::Run(Tenant tenant, const Job& job, const std::function<bool()>& cancelled) {
  Task task([&] {
    const std::unique_ptr<Backend> backend = OpenBackend(placement_);
    try {
      job(engine_, placement_);
      return backend->Record();
    } catch (...) {
      backend->Synchronize();  // The caller is about to free inputs that kernels may still read.
      throw;
    }
  });
  auto done = task.get_future();
  {
    const MutexLock lock(mutex_);
    tasks_[tenant].push_back(&task);
    ++queued_;
  }
  changed_.notify_one();
  while (done.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    if (cancelled() && Withdraw(tenant, &task)) {
      throw Error(Code::kCancelled, "the call was cancelled while it waited for the device");
    }
  }
  return PendingWork(done.get());
}

bool Worker::Withdraw(Tenant tenant, Task* task) {
  const MutexLock lock(mutex_);
  const auto queue = tasks_.find(tenant);
  if (queue == tasks_.end() || std::erase(queue->second, task) == 0) return false;
  if (queue->second.empty()) tasks_.erase(queue);
  --queued_;
  return true;
}

void Worker::NoteFreed() {
  const MutexLock lock(mutex_);
  if (!std::exchange(dirty_, true)) changed_.notify_one();
}

Worker::Task* Worker::Next() {
  auto queue = tasks_.upper_bound(last_served_);
  if (queue == tasks_.end()) queue = tasks_.begin();
  last_served_ = queue->first;
  Task* task = queue->second.front();
  queue->second.pop_front();
  if (queue->second.empty()) tasks_.erase(queue);
  --queued_;
  return task;
}

std::optional<Worker::Task> Worker::WaitForTask() {
  const MutexLock lock(mutex_);
  while (!stopping_ && tasks_.empty() && !dirty_) changed_.wait(mutex_);
  dirty_ = changed_.wait_for(
      mutex_, kIdleBeforeTrim,
      [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_ || !tasks_.empty(); });
  if (stopping_) return std::nullopt;
  return tasks_.empty() ? Task() : std::move(*Next());
}

void Worker::Loop() {
  while (std::optional<Task> task = WaitForTask()) {
    try {
      if (task->valid()) {
        (*task)();
      } else {
        OpenBackend(placement_)->Trim();
        // A GPU server's freed messages lie in the host's heap.
        if (!placement_.device.is_cpu()) OpenBackend({})->Trim();
      }
    } catch (const Error& error) {
      spdlog::warn("could not give memory back: {}", error.what());
    }
  }
}

}  // namespace lossd
