#include "server/shard/watchdog.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <array>

#include "lossd/error.h"

namespace lossd::shard {
namespace {

constexpr int kBeatMilliseconds = 100;
constexpr char kBeatByte = '.';
constexpr char kShutdownByte = 'x';

void SendByte(const Peer& peer, char word) {
  send(peer.heartbeat.socket(), &word, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace

Watchdog::Watchdog(const std::vector<Peer>& peers, const Options& options)
    : peers_(peers),
      timeout_seconds_(options.timeout_seconds),
      on_lost_(options.on_lost),
      thread_([this] { Loop(); }) {}

Watchdog::~Watchdog() {
  ended_ = true;
  thread_.join();
}

void Watchdog::Abort(int rank, const std::string& cause) {
  const MutexLock lock(mutex_);
  if (failure_) return;
  failure_ = fmt::format("the server has lost {}: {}",
                         rank == kUnknownRank ? "a rank" : fmt::format("rank {}", rank), cause);
  lost_rank_ = rank;
  ended_ = true;
  for (const Peer& peer : peers_) peer.control.Shutdown();
  if (shutting_down_) return;
  spdlog::critical("{}", *failure_);
  for (const Peer& peer : peers_) peer.heartbeat.Shutdown();
  if (listener_) listener_();
  on_lost_();
}

void Watchdog::Shutdown() {
  shutting_down_ = true;
  for (const Peer& peer : peers_) SendByte(peer, kShutdownByte);
}

void Watchdog::SetListener(std::function<void()> listener) {
  const MutexLock lock(mutex_);
  listener_ = std::move(listener);
  if (listener_ && failure_) listener_();
}

std::optional<std::string> Watchdog::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

bool Watchdog::Healthy(int rank) const {
  const MutexLock lock(mutex_);
  return !failure_ || (lost_rank_ != rank && lost_rank_ != kUnknownRank);
}

void Watchdog::Expect(std::shared_ptr<const Event> event) {
  const MutexLock lock(mutex_);
  if (expected_.empty()) first_due_ = SecondsFromNow(timeout_seconds_);
  expected_.push_back(std::move(event));
}

bool Watchdog::CollectiveIsLate() {
  const MutexLock lock(mutex_);
  for (; !expected_.empty() && expected_.front()->Passed(); expected_.pop_front()) {
    first_due_ = SecondsFromNow(timeout_seconds_);
  }
  return Clock::now() > deadline_.load() || (!expected_.empty() && Clock::now() > first_due_);
}

void Watchdog::Listen(std::vector<Clock::time_point>& due) {
  std::vector<pollfd> entries(peers_.size());
  for (size_t i = 0; i < peers_.size(); ++i) {
    entries[i] = {peers_[i].heartbeat.socket(), POLLIN, 0};
  }
  poll(entries.data(), entries.size(), kBeatMilliseconds);
  for (size_t i = 0; i < peers_.size(); ++i) {
    std::array<char, 256> words{};
    const ssize_t got = recv(entries[i].fd, words.data(), words.size(), MSG_DONTWAIT);
    const bool closed = got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
    if (std::find(words.begin(), words.end(), kShutdownByte) != words.end()) shutting_down_ = true;
    if (got > 0) due[i] = SecondsFromNow(timeout_seconds_);
    // On a shutdown the followers leave at once. The leader stays until they have closed their
    // links, so that none mistakes its exit for a failure.
    if (closed || (shutting_down_ && peers_[i].rank == 0)) {
      Abort(peers_[i].rank, "it closed its connection");
    } else if (Clock::now() > due[i]) {
      Abort(peers_[i].rank, fmt::format("it has been silent for {} s", timeout_seconds_));
    }
  }
}

void Watchdog::Loop() {
  std::vector due(peers_.size(), SecondsFromNow(timeout_seconds_));
  for (auto next_beat = Clock::now(); !ended_;) {
    if (Clock::now() >= next_beat) {
      for (const Peer& peer : peers_) SendByte(peer, kBeatByte);
      next_beat = Clock::now() + std::chrono::milliseconds(kBeatMilliseconds);
    }
    Listen(due);
    try {
      if (CollectiveIsLate()) Abort(kUnknownRank, "a collective did not finish in time");
    } catch (const Error& error) {
      Abort(kUnknownRank, error.what());
    }
  }
}

}  // namespace lossd::shard
