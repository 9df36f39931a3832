#include "client/cpp/connection.h"

namespace lossd {
namespace {

constexpr size_t kMostCached = 16;

}  // namespace

std::shared_ptr<Connection> Connection::Open(const std::string& address,
                                             const ClientOptions& options,
                                             const Deadline& deadline) {
  return {new Connection(address, options, deadline), [](Connection* connection) {
            if (!Forked()) delete connection;
          }};
}

Connection::Connection(const std::string& address, const ClientOptions& options,
                       const Deadline& deadline)
    : options_(options),
      channel_(address, options),
      lanes_(options.connections),
      lease_(channel_, &Stub::PrepareAsyncLease, deadline),
      regions_(channel_, lease_id_, options.transport) {
  v1::LeaseResponse response;
  if (!lease_.Write({}) || !lease_.Read(response)) lease_.FailIncomplete();
  lease_id_ = response.lease();
  lease_.set_deadline({Seconds(0), {}});  // The caller's context does not outlive this call.
}

const Channel& Connection::Lane(int index) {
  if (index == 0) return channel_;
  const MutexLock lock(mutex_);
  return other_channels_.try_emplace(index, channel_.address, options_).first->second;
}

void Connection::ReleaseStep(uint64_t id) noexcept {
  SendRelease(&v1::LeaseRequest::set_release_step, id);
}

void Connection::ReleaseAccumulator(uint64_t id) noexcept {
  SendRelease(&v1::LeaseRequest::set_release_accumulator, id);
}

void Connection::SendRelease(void (v1::LeaseRequest::*set)(uint64_t), uint64_t id) noexcept {
  if (Forked()) return;
  const MutexLock lock(lease_mutex_);
  if (!std::exchange(lease_open_, false)) return;
  try {
    v1::LeaseRequest request;
    (request.*set)(id);
    lease_.set_deadline({Seconds(5), {}});
    lease_open_ = lease_.Write(request);
  } catch (const std::exception&) {
    // The write was cancelled, which ends the lease.
  }
}

bool Connection::Cached(const std::string& id) const {
  const MutexLock lock(mutex_);
  return cached_.contains(id);
}

void Connection::NoteCached(const std::string& id, const std::string& replaced) {
  const MutexLock lock(mutex_);
  if (cached_.size() >= kMostCached) cached_.clear();
  cached_.erase(replaced);
  cached_.insert(id);
}

void Connection::ForgetCached() {
  const MutexLock lock(mutex_);
  cached_.clear();
}

}  // namespace lossd
