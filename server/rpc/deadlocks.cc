#include "server/rpc/deadlocks.h"

#include "base/fail.h"
#include "base/size.h"

namespace lossd {
namespace {

constexpr auto kHeldTooLong = std::chrono::seconds(5);
// A client that waits sends its call again at least four times a second.
constexpr auto kNoLongerWaiting = std::chrono::seconds(2);

}  // namespace

void Deadlocks::RefuseIfStuck(const Lease& lease, const Need& need) {
  const auto clients = leases_.List(lease.tenant);
  const int64_t room = admission_.RoomBesideLasting(lease.tenant);
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::erase_if(waiters_, [&](const auto& each) {
    return now - each.second.last_refused > kNoLongerWaiting;
  });
  waiters_[&lease].last_refused = now;

  int64_t steps = 0;
  int64_t held = 0;
  std::set<HeadPtr> weights = need.cached;
  for (const auto& client : clients) {
    const auto waiter = waiters_.find(client.get());
    if (waiter == waiters_.end()) continue;
    auto& since = waiter->second.held_since;
    std::erase_if(since, [](const auto& each) { return each.first.expired(); });
    const auto has_stayed = [&](const std::shared_ptr<const void>& item) {
      return now - since.try_emplace(item, now).first->second >= kHeldTooLong;
    };
    for (const auto& step : client->steps.List()) {
      if (!has_stayed(step)) continue;
      ++steps;
      held += step->charged_bytes;
      weights.insert(step->heads.begin(), step->heads.end());
    }
    for (const HeadPtr& weight : client->pins.List()) {
      if (has_stayed(weight)) weights.insert(weight);
    }
  }
  for (const HeadPtr& weight : weights) {
    if (!weight->weight.head) held += weight->weight.bytes();  // Named ones are lasting.
  }
  if (held + need.bytes <= room) return;
  Fail(Code::kResourceExhausted,
       "--max-tenant-size: {} more does not fit into {} beside {} of weights and of your {} open "
       "steps, and waiting cannot free those; run Backward sooner, or detach the losses that you "
       "keep",
       FormatSize(need.bytes), FormatSize(room), FormatSize(held), steps);
}

}  // namespace lossd
