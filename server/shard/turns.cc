#include "server/shard/turns.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace lossd::shard {
namespace {

constexpr auto kLongestHold = std::chrono::seconds(2);
// A matrix that moves at least this fast keeps its turn.
constexpr double kSlowestBytesPerSecond = 32 << 20;
constexpr auto kLongestGap = std::chrono::milliseconds(200);

}  // namespace

void Turns::Begin(Kind kind, const std::function<void()>& check) {
  const MutexLock lock(mutex_);
  std::deque<uint64_t>& queue = kind == Kind::kPass ? passes_ : briefs_;
  if (kind == Kind::kPass && queue.empty()) held_since_ = Clock::now();
  const uint64_t ticket = queue.emplace_back(tickets_++);
  const absl::Cleanup leave = [&] { std::erase(queue, ticket); };
  const auto is_next = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !busy_ && queue.front() == ticket && PassIsNext() == (kind == Kind::kPass);
  };
  // The timeout also ends a hold that has lapsed.
  while (!changed_.wait_for(mutex_, std::chrono::milliseconds(10), is_next)) check();
  busy_ = true;
  last_ = kind;
}

void Turns::End() {
  const MutexLock lock(mutex_);
  busy_ = false;
  if (last_ == Kind::kPass) held_since_ = Clock::now();
  changed_.notify_all();
}

bool Turns::PassIsNext() {
  const Clock::time_point now = Clock::now();
  std::erase_if(expected_until_, [&](const auto& each) { return each.second <= now; });
  if (passes_.empty()) return false;
  return now - held_since_ >= kLongestHold || (briefs_.empty() && expected_until_.empty());
}

void Turns::ExpectMore(uint64_t matrix, int64_t bytes) {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  Clock::time_point& until = expected_until_[matrix];
  const Clock::duration left = std::max(until, now) - now;
  until = std::min(SecondsFromNow(bytes / kSlowestBytesPerSecond) + left, now + kLongestGap);
}

void Turns::ExpectNoMore(uint64_t matrix) {
  const MutexLock lock(mutex_);
  if (expected_until_.erase(matrix) > 0) changed_.notify_all();
}

}  // namespace lossd::shard
