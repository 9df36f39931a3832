// The barriers and shared decisions of one pass over a trainer's VocabGroup.
#pragma once

#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "engine/votes.h"
#include "lossd/vocab_group.h"

namespace lossd {

// Each call is one round: an all-gather, on the host, of ballots that all have the same size. So a
// rank that has failed can send its error to whichever barrier the others are at. Lives for one
// pass, on one thread.
class GroupVotes : public Votes {
 public:
  explicit GroupVotes(VocabGroup& group) : group_(group) {}

  // The rank whose values Adopt takes.
  void set_leader(int rank) { leader_ = rank; }
  // Runs on every rank after a round has failed, before the error is thrown.
  void set_on_failure(std::function<void()> callback) { on_failure_ = std::move(callback); }

  // Returns every rank's `data`, in rank order, cut to Error::kMaxTextBytes. Fails unless all ranks
  // bring the same tag.
  std::vector<std::string> AllGather(std::string_view tag, std::string_view data);
  void Barrier(std::string_view tag) { AllGather(tag, ""); }
  // Runs a method of the group. If that throws, the ranks are out of step, and this one votes no
  // more.
  void RunCollective(const std::function<void()>& call);

  void Together(const std::function<void()>& work) override;
  void Adopt(std::span<char> bytes) override;
  bool All(bool condition) override;
  void RequireSame(uint64_t digest) override;

 private:
  struct Ballot;

  // `failure` is the exception that `own` reports, if any.
  std::vector<Ballot> RunRound(const Ballot& own, const std::exception_ptr& failure);

  VocabGroup& group_;
  int leader_ = 0;
  bool ended_ = false;  // by an error after which no rank tries again
  std::function<void()> on_failure_ = [] {};
};

}  // namespace lossd
