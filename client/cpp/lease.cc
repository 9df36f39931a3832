#include "client/cpp/lease.h"

namespace lossd {
namespace {

std::string OpenLease(Stream<v1::LeaseRequest, v1::LeaseResponse>& stream) {
  v1::LeaseResponse response;
  if (!stream.Write({}) || !stream.Read(response)) stream.FailIncomplete();
  return response.lease();
}

}  // namespace

ClientLease::ClientLease(const Channel& channel, const Deadline& deadline)
    : stream_(channel, &Stub::PrepareAsyncLease, deadline),
      id_(OpenLease(stream_)),
      sockets_(stream_.peer()) {
  stream_.set_deadline({Seconds::max(), {.interrupted = [this] { return ended_.load(); }}});
  writer_ = std::thread(&ClientLease::WriteReleases, this);
}

ClientLease::~ClientLease() {
  {
    const MutexLock lock(mutex_);
    ended_ = true;
  }
  changed_.notify_all();
  writer_.join();  // A write that is stalled gives up at its next poll.
}

void ClientLease::ReleaseStep(uint64_t step) noexcept {
  v1::LeaseRequest request;
  request.set_release_step(step);
  Enqueue(std::move(request));
}

void ClientLease::ReleaseAccumulator(uint64_t accumulator) noexcept {
  v1::LeaseRequest request;
  request.set_release_accumulator(accumulator);
  Enqueue(std::move(request));
}

void ClientLease::Enqueue(v1::LeaseRequest request) {
  if (Forked()) return;
  const MutexLock lock(mutex_);
  if (ended_) return;
  unsent_.push_back(std::move(request));
  changed_.notify_all();
}

void ClientLease::Flush(const Deadline& deadline) {
  const auto done = [this]()
                        ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return ended_ || unsent_.empty(); };
  // The call that follows reports an expired deadline.
  for (; !deadline.expired(); deadline.context.CheckInterrupt()) {
    const MutexLock lock(mutex_);
    if (changed_.wait_for(mutex_, kInterruptPoll, done)) return;
  }
}

void ClientLease::WriteReleases() {
  for (;;) {
    v1::LeaseRequest request;
    {
      const MutexLock lock(mutex_);
      while (!ended_ && unsent_.empty()) changed_.wait(mutex_);
      if (ended_) return;
      request = unsent_.front();
    }
    bool written = false;
    try {
      written = stream_.Write(request);
    } catch (const std::exception&) {
      // The destructor has interrupted it.
    }
    const MutexLock lock(mutex_);
    unsent_.pop_front();
    if (!written) ended_ = true;
    changed_.notify_all();
  }
}

}  // namespace lossd
