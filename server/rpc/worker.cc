#include "server/rpc/worker.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "kernels/error.h"

namespace lossd {
namespace {

// Longer than the gap between a Forward and its Backward usually is.
constexpr auto kIdleBeforeTrim = std::chrono::seconds(2);

}  // namespace

Worker::Worker(Device device)
    : placement_{device, CreateStream(device)}, thread_([this] { Loop(); }) {}

Worker::~Worker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Worker::Run(const std::function<void(const Placement&)>& job) {
  std::packaged_task<void()> task([&] {
    const std::unique_ptr<Backend> backend = OpenBackend(placement_);
    try {
      job(placement_);
    } catch (...) {
      backend->Synchronize();  // The caller is about to free inputs that kernels may still read.
      throw;
    }
    backend->Synchronize();
  });
  std::future<void> done = task.get_future();
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(task));
  }
  changed_.notify_one();
  done.get();
}

void Worker::NoteFreed() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(dirty_, true)) changed_.notify_one();
}

void Worker::Loop() {
  const auto has_work = [this] { return stopping_ || !jobs_.empty(); };
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    changed_.wait(lock, [&] { return has_work() || dirty_; });
    dirty_ = changed_.wait_for(lock, kIdleBeforeTrim, has_work);
    std::packaged_task<void()> job;
    if (!jobs_.empty()) {
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    lock.unlock();
    try {
      job.valid() ? job() : OpenBackend(placement_)->Trim();
    } catch (const Error& error) {
      spdlog::warn("could not give memory back: {}", error.what());
    }
    lock.lock();
  }
}

}  // namespace lossd
