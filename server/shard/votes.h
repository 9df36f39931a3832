// The ranks' barriers and shared decisions, over the control links.
#pragma once

#include "engine/votes.h"
#include "server/shard/control_plane.h"

namespace lossd::shard {

// Each call is one round: every follower sends a Vote to the leader, which sends all of them the
// outcome. A rank that has failed sends its error as its vote, whichever barrier the others are at,
// and all ranks then throw that error. Owned by the Group. For one thread at a time.
class RankVotes : public Votes {
 public:
  RankVotes(const Options& options, ControlPlane& control)
      : leads_(options.rank == 0), control_(control), timeout_seconds_(options.join_seconds) {}

  // How long the leader waits for a round's votes. At first, Options::join_seconds.
  void set_timeout(double seconds) { timeout_seconds_ = seconds; }
  // Runs on every rank after a round has failed, before the error is thrown.
  void set_on_failure(std::function<void()> callback) { on_failure_ = std::move(callback); }

  // Returns every rank's `data`, in rank order. Fails unless all ranks bring the same tag.
  std::vector<std::string> AllGather(const std::string& tag, const std::string& data);
  void Barrier(const std::string& tag) { AllGather(tag, ""); }

  void Together(const std::function<void()>& work) override;
  void Adopt(std::span<char> bytes) override;
  bool All(bool condition) override;
  void RequireSame(uint64_t digest) override;

 private:
  control::Vote RunRound(const control::Vote& own);

  const bool leads_;
  ControlPlane& control_;
  double timeout_seconds_;
  std::function<void()> on_failure_ = [] {};
};

}  // namespace lossd::shard
