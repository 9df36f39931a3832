// The client's end of a Lease stream.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "base/mutex.h"
#include "client/cpp/forks.h"
#include "client/cpp/stream.h"

namespace lossd {

// Keeps a lease open until it is destroyed. Releases come from destructors, which must not wait for
// the network, so a thread of its own writes them, however long the link stalls. Owned by the
// Connection. Thread-safe.
class ClientLease {
 public:
  // Waits for the lease's id. The channel outlives this.
  ClientLease(const Channel& channel, const Deadline& deadline);
  ClientLease(const ClientLease&) = delete;
  ClientLease& operator=(const ClientLease&) = delete;
  ~ClientLease();

  const std::string& id() const { return id_; }

  // These return at once, and cannot fail: if the stream has ended, the server has freed
  // everything.
  void ReleaseStep(uint64_t step) noexcept;
  void ReleaseAccumulator(uint64_t accumulator) noexcept;
  // Waits until the releases so far are on their way. A call that overtook them could be refused
  // for the room that they free.
  void Flush(const Deadline& deadline);

 private:
  void Enqueue(v1::LeaseRequest request);
  void WriteReleases();

  Stream<v1::LeaseRequest, v1::LeaseResponse> stream_;  // the writer's alone, once that runs
  const std::string id_;
  const CloseOnFork sockets_;

  Mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<v1::LeaseRequest> unsent_ ABSL_GUARDED_BY(mutex_);  // the first is being written
  std::atomic<bool> ended_ = false;                              // set under the lock
  std::thread writer_;
};

}  // namespace lossd
