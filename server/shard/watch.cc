#include "server/shard/watch.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <array>

#include "lossd/error.h"

namespace lossd::shard {
namespace {

constexpr int kBeatMilliseconds = 100;
constexpr char kBeat = '.';
constexpr char kGoodbye = 'x';

void Say(const Member& member, char word) {
  send(member.heartbeat.socket(), &word, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace

Watch::Watch(const std::vector<Member>& members, const Options& options)
    : members_(members),
      timeout_seconds_(options.timeout_seconds),
      on_lost_(options.on_lost),
      thread_([this] { Loop(); }) {}

Watch::~Watch() {
  ended_ = true;
  thread_.join();
}

void Watch::Lose(int rank, const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = fmt::format("the server has lost {}: {}",
                         rank == kUnknownRank ? "a rank" : fmt::format("rank {}", rank), cause);
  lost_rank_ = rank;
  ended_ = true;
  for (const Member& member : members_) member.orders.Cut();
  if (dismissed_) return;
  spdlog::critical("{}", *failure_);
  for (const Member& member : members_) member.heartbeat.Cut();
  if (listener_) listener_();
  on_lost_();
}

void Watch::Dismiss() {
  dismissed_ = true;
  for (const Member& member : members_) Say(member, kGoodbye);
}

void Watch::SetListener(std::function<void()> listener) {
  const std::lock_guard lock(mutex_);
  listener_ = std::move(listener);
  if (listener_ && failure_) listener_();
}

std::optional<std::string> Watch::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

bool Watch::Healthy(int rank) const {
  const std::lock_guard lock(mutex_);
  return !failure_ || (lost_rank_ != rank && lost_rank_ != kUnknownRank);
}

void Watch::Expect(std::shared_ptr<const Event> event) {
  const std::lock_guard lock(mutex_);
  if (expected_.empty()) first_due_ = In(timeout_seconds_);
  expected_.push_back(std::move(event));
}

bool Watch::CollectiveIsLate() {
  const std::lock_guard lock(mutex_);
  for (; !expected_.empty() && expected_.front()->Passed(); expected_.pop_front()) {
    first_due_ = In(timeout_seconds_);
  }
  return Clock::now() > deadline_.load() || (!expected_.empty() && Clock::now() > first_due_);
}

void Watch::Listen(std::vector<Clock::time_point>& due) {
  std::vector<pollfd> entries(members_.size());
  for (size_t i = 0; i < members_.size(); ++i) {
    entries[i] = {members_[i].heartbeat.socket(), POLLIN, 0};
  }
  poll(entries.data(), entries.size(), kBeatMilliseconds);
  for (size_t i = 0; i < members_.size(); ++i) {
    std::array<char, 256> words{};
    const ssize_t got = recv(entries[i].fd, words.data(), words.size(), MSG_DONTWAIT);
    const bool closed = got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
    if (std::find(words.begin(), words.end(), kGoodbye) != words.end()) dismissed_ = true;
    if (got > 0) due[i] = In(timeout_seconds_);
    // The leader goes on until the others have left, so that none misses its goodbye.
    if (closed || (dismissed_ && members_[i].rank == 0)) {
      Lose(members_[i].rank, "it closed its connection");
    } else if (Clock::now() > due[i]) {
      Lose(members_[i].rank, fmt::format("it has been silent for {} s", timeout_seconds_));
    }
  }
}

void Watch::Loop() {
  std::vector due(members_.size(), In(timeout_seconds_));
  for (auto next_beat = Clock::now(); !ended_;) {
    if (Clock::now() >= next_beat) {
      for (const Member& member : members_) Say(member, kBeat);
      next_beat = Clock::now() + std::chrono::milliseconds(kBeatMilliseconds);
    }
    Listen(due);
    try {
      if (CollectiveIsLate()) Lose(kUnknownRank, "a collective did not finish in time");
    } catch (const Error& error) {
      Lose(kUnknownRank, error.what());
    }
  }
}

}  // namespace lossd::shard
