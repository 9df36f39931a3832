#include "server/shard/votes.h"

#include <algorithm>

#include "base/fail.h"

namespace lossd::shard {
namespace {

control::Vote FailureOf(const std::exception& failure) {
  const auto* error = dynamic_cast<const Error*>(&failure);
  control::Vote vote;
  vote.set_code(static_cast<int>(error != nullptr ? error->code() : Code::kInternal));
  vote.set_error(failure.what());
  vote.set_out_of_memory(dynamic_cast<const OutOfMemory*>(&failure) != nullptr ||
                         dynamic_cast<const std::bad_alloc*>(&failure) != nullptr);
  return vote;
}

// If several ranks fail, the most severe error is reported. A broken device ranks highest, and
// running out of memory lowest, as the step is tried again after that.
int Severity(const control::Vote& vote) {
  if (vote.code() == 0) return 0;
  if (vote.out_of_memory()) return 1;
  return vote.code() == static_cast<int>(Code::kDataLoss) ? 3 : 2;
}

// Merges one follower's vote into the outcome so far.
void MergeVote(control::Vote& outcome, control::Vote vote, int rank) {
  if (vote.code() == 0 && outcome.code() == 0 && vote.tag() != outcome.tag()) {
    vote = FailureOf(std::logic_error(
        fmt::format("the ranks disagree: '{}' against '{}'", outcome.tag(), vote.tag())));
  }
  if (Severity(vote) > Severity(outcome)) {
    outcome = vote;
    outcome.set_error(fmt::format("{} (on rank {})", vote.error(), rank));
  } else {
    outcome.mutable_data()->MergeFrom(vote.data());
  }
}

}  // namespace

control::Vote RankVotes::RunRound(const control::Vote& own) {
  const std::vector<Peer>& peers = control_.peers();
  control::Vote outcome = own;
  if (leads_) {
    const auto deadline = SecondsFromNow(timeout_seconds_);
    for (const Peer& peer : peers) {
      control::Vote vote;
      control_.RunOrAbort(peer.rank, [&] { peer.control.Receive(vote, deadline); });
      MergeVote(outcome, std::move(vote), peer.rank);
    }
    for (const Peer& peer : peers) {
      control_.RunOrAbort(peer.rank, [&] { peer.control.Send(outcome); });
    }
  } else {
    control_.RunOrAbort(0, [&] {
      peers.front().control.Send(own);
      peers.front().control.Receive(outcome, Clock::time_point::max());
    });
  }
  if (outcome.code() == 0) return outcome;
  on_failure_();
  if (outcome.out_of_memory()) throw PropagatedAs<OutOfMemory>(outcome.error());
  throw PropagatedAs<Error>(static_cast<Code>(outcome.code()), outcome.error());
}

std::vector<std::string> RankVotes::AllGather(const std::string& tag, const std::string& data) {
  control::Vote own;
  own.set_tag(tag);
  own.add_data(data);
  const control::Vote outcome = RunRound(own);
  return {outcome.data().begin(), outcome.data().end()};
}

void RankVotes::Together(const std::function<void()>& work) {
  try {
    work();
  } catch (const Propagated&) {
    throw;
  } catch (const std::exception& error) {
    RunRound(FailureOf(error));  // Throws here, and on the other ranks at their next barrier.
  }
  Barrier("done");
}

void RankVotes::Adopt(std::span<char> bytes) {
  AllGather(fmt::format("adopt {}", bytes.size()), {bytes.begin(), bytes.end()})
      .front()
      .copy(bytes.data(), bytes.size());
}

bool RankVotes::All(bool condition) {
  const std::vector<std::string> all = AllGather("all", condition ? "yes" : "no");
  return std::count(all.begin(), all.end(), "yes") == std::ssize(all);
}

void RankVotes::RequireSame(uint64_t digest) { Barrier(fmt::format("digest {:x}", digest)); }

}  // namespace lossd::shard
