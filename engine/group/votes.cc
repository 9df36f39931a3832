#include "engine/group/votes.h"

#include <algorithm>
#include <array>

#include "base/fail.h"

namespace lossd {
namespace {

// A shortage of memory that all ranks know of. They may try again together.
class SharedShortage : public OutOfMemory {
 public:
  using OutOfMemory::OutOfMemory;
};

template <size_t kCapacity>
struct FixedText {
  size_t size = 0;
  std::array<char, kCapacity> bytes = {};

  void Set(std::string_view text) { size = text.copy(bytes.data(), kCapacity); }
  std::string_view view() const { return {bytes.data(), size}; }
};

// In order of severity. If several ranks fail, the most severe error is reported.
enum class Outcome : int32_t { kFine, kOutOfMemory, kFailed };

}  // namespace

struct GroupVotes::Ballot {
  Outcome outcome = Outcome::kFine;
  Code code = Code::kInternal;
  FixedText<64> tag = {};                     // names the barrier
  FixedText<Error::kMaxTextBytes> data = {};  // or the error's text
};

void GroupVotes::RunCollective(const std::function<void()>& call) {
  try {
    call();
  } catch (...) {
    ended_ = true;
    throw;
  }
}

std::vector<GroupVotes::Ballot> GroupVotes::RunRound(const Ballot& own,
                                                     const std::exception_ptr& failure) {
  std::vector<Ballot> all(group_.size());
  RunCollective([&] {
    group_.AllGatherOnHost({reinterpret_cast<const char*>(&own), sizeof own},
                           {reinterpret_cast<char*>(all.data()), all.size() * sizeof own});
  });
  const auto worst = std::ranges::max_element(all, {}, &Ballot::outcome);
  const auto astray = std::ranges::find_if(
      all, [&](const Ballot& each) { return each.tag.view() != all.front().tag.view(); });
  if (worst->outcome == Outcome::kFine && astray == all.end()) return all;

  ended_ = worst->outcome != Outcome::kOutOfMemory;
  RunCollective(on_failure_);
  if (own.outcome == Outcome::kFailed) std::rethrow_exception(failure);
  if (worst->outcome == Outcome::kFine) {
    Refuse(
        "vocab_group: got ranks at different points of a pass ('{}' on rank 0, '{}' on rank {}), "
        "want the same calls in the same order, with the same upstream gradients",
        all.front().tag.view(), astray->tag.view(), astray - all.begin());
  }
  const std::string text =
      fmt::format("{} (on rank {} of vocab_group)", worst->data.view(), worst - all.begin());
  if (worst->outcome == Outcome::kOutOfMemory) throw SharedShortage(text);
  throw Error(worst->code, text);
}

std::vector<std::string> GroupVotes::AllGather(std::string_view tag, std::string_view data) {
  Ballot own;
  own.tag.Set(tag);
  own.data.Set(data);
  std::vector<std::string> all;
  for (const Ballot& ballot : RunRound(own, nullptr)) all.emplace_back(ballot.data.view());
  return all;
}

void GroupVotes::Together(const std::function<void()>& work) {
  try {
    work();
  } catch (const SharedShortage&) {
    throw;
  } catch (const std::exception& thrown) {
    if (ended_) throw;
    const auto* error = dynamic_cast<const Error*>(&thrown);
    const bool shortage = dynamic_cast<const OutOfMemory*>(&thrown) != nullptr ||
                          dynamic_cast<const std::bad_alloc*>(&thrown) != nullptr;
    Ballot own{shortage ? Outcome::kOutOfMemory : Outcome::kFailed,
               error != nullptr ? error->code() : Code::kInternal};
    own.data.Set(Error(own.code, thrown.what()).what());
    RunRound(own, std::current_exception());  // Throws here, and at the others' next barrier.
  }
  Barrier("done");
}

void GroupVotes::Adopt(std::span<char> bytes) {
  const std::string tag = fmt::format("adopt {} bytes", bytes.size());
  for (size_t done = 0; done < bytes.size();) {
    const std::span<char> rest = bytes.subspan(done);
    done += AllGather(tag, {rest.data(), rest.size()})[leader_].copy(rest.data(), rest.size());
  }
}

bool GroupVotes::All(bool condition) {
  return std::ranges::count(AllGather("all", condition ? "yes" : "no"), "no") == 0;
}

void GroupVotes::RequireSame(uint64_t digest) { Barrier(fmt::format("digest {:x}", digest)); }

}  // namespace lossd
