#include "server/rpc/shard_rendezvous.h"

#include <fmt/format.h>

#include "base/fail.h"
#include "engine/sequence_group/share.h"

namespace lossd {
namespace {

// Groups that wait are bounded by --max-queue, as each holds a call. Failed ones hold none.
constexpr int64_t kMostFailedGroups = 1024;  // of a tenant

std::chrono::steady_clock::time_point EndOfTimeout(const v1::Shard& shard) {
  // A shard that was refused for its timeout has the default here.
  const double given = shard.timeout_seconds();
  const bool valid = given > 0 && given <= kLongestShardTimeout;
  const std::chrono::duration<double> seconds(valid ? given : v1::Shard().timeout_seconds());
  return std::chrono::steady_clock::now() + std::chrono::ceil<std::chrono::milliseconds>(seconds);
}

}  // namespace

std::string ShardRendezvous::Missing(const Group& group) {
  std::vector<int64_t> missing;
  for (int64_t rank = 0; rank < group.size; ++rank) {
    if (!group.seen.contains(rank)) missing.push_back(rank);
  }
  return fmt::format("rank {} of {}", fmt::join(missing, ", "), group.size);
}

std::shared_ptr<ShardRendezvous::Group> ShardRendezvous::Enter(const Key& key,
                                                               const v1::Shard& shard) {
  const Clock::time_point now = Clock::now();
  std::erase_if(groups_, [&](const auto& entry) { return entry.second->forget_at < now; });
  std::shared_ptr<Group>& group = groups_[key];
  if (!group) group = std::make_shared<Group>(Group{.size = shard.size()});
  if (shard.rank() >= 0 && shard.rank() < group->size) group->seen.insert(shard.rank());
  return group;
}

void ShardRendezvous::FailGroup(const Key& key, Group& group, const v1::Shard& shard,
                                const Error& error) {
  if (!group.failure) {
    group.failure = error;
    group.shares.clear();
    group.forget_at = EndOfTimeout(shard);
    changed_.notify_all();
  }
  const auto failed = std::ranges::count_if(groups_, [&](const auto& entry) {
    return entry.first.first == key.first && entry.second->failure;
  });
  if (std::ssize(group.seen) >= group.size || failed > kMostFailedGroups) groups_.erase(key);
}

void ShardRendezvous::Abort(Tenant tenant, const v1::Shard& shard, const Error& error) {
  const Key key{tenant, shard.group()};
  const MutexLock lock(mutex_);
  const std::shared_ptr<Group> group = Enter(key, shard);
  FailGroup(key, *group, shard, OnOtherRank(error, shard.rank()));
}

void ShardRendezvous::RunFormula(Group& group, const std::vector<std::string>& shares) {
  std::shared_ptr<const WholeLoss> whole;
  std::optional<Error> failure;
  try {
    whole = std::make_shared<const WholeLoss>(shares);
  } catch (const Error& error) {
    failure = error;
  } catch (const std::bad_alloc&) {
    failure = OutOfMemory("out of host memory");
  } catch (const std::exception& error) {
    failure = Error(Code::kInternal, error.what());
  }
  const MutexLock lock(mutex_);
  group.whole = std::move(whole);
  group.failure = std::move(failure);
  changed_.notify_all();
}

std::shared_ptr<const WholeLoss> ShardRendezvous::Meet(Tenant tenant, const v1::Shard& shard,
                                                       const std::string& share,
                                                       const std::function<bool()>& cancelled) {
  const Key key{tenant, shard.group()};
  const Clock::time_point deadline = EndOfTimeout(shard);
  std::shared_ptr<Group> group;
  std::vector<std::string> shares;  // taken by the last rank to come
  const auto error = [&](Code code, const char* field, const std::string& text) {
    return Error(code, fmt::format("{}: {}, in group '{}'", field, text, shard.group()));
  };
  {
    const MutexLock lock(mutex_);
    group = Enter(key, shard);
    if (group->failure) {
      FailGroup(key, *group, shard, *group->failure);
    } else if (shard.size() != group->size) {
      const auto text = fmt::format("got {} and {}, want one size", group->size, shard.size());
      group->size = std::max(group->size, shard.size());  // That many may yet come to hear of it.
      group->seen.insert(shard.rank());
      FailGroup(key, *group, shard, error(Code::kInvalidArgument, "shard.size", text));
    } else if (!group->shares.try_emplace(shard.rank(), share).second) {
      const auto text = fmt::format("got {} twice, want each rank once", shard.rank());
      FailGroup(key, *group, shard, error(Code::kInvalidArgument, "shard.rank", text));
    } else if (std::ssize(group->shares) == group->size) {
      for (auto& [rank, bytes] : group->shares) shares.push_back(std::move(bytes));
      group->complete = true;
      groups_.erase(key);
    }
  }
  if (!shares.empty()) RunFormula(*group, shares);

  const MutexLock lock(mutex_);
  while (!group->whole && !group->failure) {
    const bool left = !group->complete && cancelled();
    if (left || (!group->complete && Clock::now() >= deadline)) {
      const auto text = fmt::format("got nothing from {} before rank {} {}", Missing(*group),
                                    shard.rank(), left ? "ended its call" : "timed out");
      FailGroup(key, *group, shard, error(Code::kDeadlineExceeded, "shard", text));
    } else {
      changed_.wait_for(mutex_, std::chrono::milliseconds(20));
    }
  }
  if (group->failure) throw Error(*group->failure);
  return group->whole;
}

}  // namespace lossd
