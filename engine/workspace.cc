#include "engine/workspace.h"

#include <absl/cleanup/cleanup.h>

#include <chrono>
#include <exception>
#include <utility>

#include "engine/planner/problem.h"
#include "engine/votes.h"
#include "lossd/error.h"

namespace lossd {
namespace {

// Running out of memory is slow, so a smaller workspace stays for this many calls.
constexpr int kCallsBeforeGrowing = 100;
constexpr int kCallsBeforeBetting = 1000;
constexpr int64_t kSmallestRetry = 16 << 20;

}  // namespace

struct Workspace::Entry {
  PlanSlot plan;
  int64_t counted = 0;
  int64_t allowance = 0;  // its own workspace and what it borrowed
  std::shared_ptr<std::atomic<int64_t>> total;

  void Empty() {
    plan = nullptr;
    *total -= std::exchange(counted, 0);
  }
  ~Entry() { Empty(); }
};

void Workspace::Run(const EngineContext& context, int64_t default_bytes,
                    const std::function<void(int64_t)>& work) {
  if (runner_ == std::this_thread::get_id()) {
    throw Error(Code::kFailedPrecondition, "lossd was called from a signal handler during a call");
  }
  while (!running_.try_lock_for(std::chrono::milliseconds(20))) {
    context.CheckInterrupt();
    if (process_ == getpid()) continue;
    throw Error(Code::kFailedPrecondition,
                "this process was forked while another thread's call was using this step's "
                "workspace; run the forward pass again, in C++ on a new Engine");
  }
  const MutexLock lock(running_, std::adopt_lock);
  process_ = getpid();
  runner_ = std::this_thread::get_id();
  const absl::Cleanup leave = [this] { runner_ = std::thread::id(); };
  const int64_t limit = std::min(limit_.value_or(default_bytes), kUnlimited);
  if (ceiling_ && ++calls_since_shortage_ > kCallsBeforeGrowing) {
    ceiling_ = 2 * *ceiling_ < limit ? std::optional(2 * *ceiling_) : std::nullopt;
    calls_since_shortage_ = 0;
  }
  usable_ = std::min(limit, ceiling_.value_or(limit));
  if (calls_without_bets_ > 0) --calls_without_bets_;
  std::exception_ptr shortage;
  // When sharded, this first barrier lies outside the loop: a rank that failed before it came here
  // will not try again, so its error must end the call.
  for (int64_t bytes = Agreed(context.votes, usable_);;) {
    try {
      const auto attempt = [&] { work(bytes); };
      context.votes != nullptr ? context.votes->Together(attempt) : attempt();
      if (shortage && bytes < usable_) {
        ceiling_ = bytes;
        calls_since_shortage_ = 0;
      }
      return;
    } catch (const OutOfMemory&) {
      if (!shortage) shortage = std::current_exception();
    }
    bool evicted = false;
    while (EvictOldest()) evicted = true;
    evicted = !OnAll(context.votes, !evicted);
    if (!evicted) bytes = bytes > kSmallestRetry ? std::max(bytes / 2, kSmallestRetry) : 0;
    bytes = Agreed(context.votes, bytes);
    if (bytes == 0) std::rethrow_exception(shortage);
  }
}

std::unique_ptr<Backend> Workspace::OpenSide(Device device) {
  RequireRunning();
  if (side_stream_ == nullptr) side_stream_ = CreateStream(device);
  return OpenBackend({device, side_stream_});
}

void Workspace::MakeRoom(int64_t bytes) {
  RequireRunning();
  // A small step must not evict a large one's plan that has room to spare.
  const auto allowance = [this] {
    RequireRunning();
    int64_t most = usable_;
    for (const std::weak_ptr<Entry>& waiting : entries_) {
      if (const auto entry = waiting.lock(); entry && entry->plan)
        most = std::max(most, entry->allowance);
    }
    return most;
  };
  while (*kept_bytes_ + bytes > allowance() && EvictOldest()) {
  }
}

std::shared_ptr<PlanSlot> Workspace::Keep(std::shared_ptr<Plan> plan, int64_t bytes,
                                          int64_t borrowed) {
  RequireRunning();
  std::erase_if(entries_, [](const auto& entry) { return entry.expired(); });
  const auto entry = std::make_shared<Entry>();
  entry->counted = bytes;
  entry->allowance = usable_ + borrowed;
  entry->total = kept_bytes_;
  entry->plan = std::move(plan);
  *kept_bytes_ += entry->counted;
  entries_.push_back(entry);
  return {entry, &entry->plan};
}

void Workspace::NoteLostBet() {
  RequireRunning();
  calls_without_bets_ = kCallsBeforeBetting;
}

bool Workspace::MayBet() const {
  RequireRunning();
  return calls_without_bets_ == 0;
}

void Workspace::RequireRunning() const {
  if (runner_ == std::this_thread::get_id()) return;
  throw Error(Code::kInternal, "the workspace was used outside Workspace::Run");
}

bool Workspace::EvictOldest() {
  while (!entries_.empty()) {
    const std::shared_ptr<Entry> entry = entries_.front().lock();
    entries_.pop_front();
    if (entry) {
      entry->Empty();
      return true;
    }
  }
  return false;
}

}  // namespace lossd
