// The engine's collectives over a trainer's VocabGroup.
#pragma once

#include <vector>

#include "engine/group/votes.h"
#include "kernels/communicator.h"

namespace lossd {

// Each collective begins with a vote, so it starts only when all ranks are sure to take part. Sums
// reach every rank.
//
// No kernel takes a head without rows. So a rank whose shard is empty runs the step on one row of
// zeros, and this class leaves its parts out of every gather and sum. That rank still receives the
// others' parts, and so arrives at the same outputs and the same hidden gradient.
//
// Lives for one pass, on one thread.
class GroupCommunicator : public Communicator {
 public:
  // `owners` are the ranks that have rows, in order.
  GroupCommunicator(VocabGroup& group, GroupVotes& votes, const Placement& placement,
                    std::vector<int> owners);
  GroupCommunicator(const GroupCommunicator&) = delete;
  GroupCommunicator& operator=(const GroupCommunicator&) = delete;
  ~GroupCommunicator() override;

  int count() const override { return static_cast<int>(owners_.size()); }
  // Each `backend` must be on the placement's stream.
  Buffer Gather(Backend& backend, const Buffer& own, int64_t bytes) override;
  void Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) override;
  void Join(Backend& /*backend*/) override { JoinPending(); }

 private:
  void JoinPending();

  VocabGroup& group_;
  GroupVotes& votes_;
  const Placement placement_;
  const std::vector<int> owners_;
  std::vector<Buffer> pending_;  // of the sums that have been started and not joined
};

}  // namespace lossd
