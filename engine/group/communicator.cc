#include "engine/group/communicator.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace lossd {

GroupCommunicator::GroupCommunicator(VocabGroup& group, GroupVotes& votes,
                                     const Placement& placement, std::vector<int> owners)
    : group_(group), votes_(votes), placement_(placement), owners_(std::move(owners)) {
  // Pending sums do finish, as all ranks started each. A retry needs their memory.
  votes_.set_on_failure([this] { JoinPending(); });
}

GroupCommunicator::~GroupCommunicator() {
  votes_.set_on_failure([] {});
  try {
    JoinPending();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Sums are left only while another error is on its way to the caller.
  }
}

Buffer GroupCommunicator::Gather(Backend& backend, const Buffer& own, int64_t bytes) {
  Buffer all = backend.Allocate(group_.size() * bytes);
  Buffer of_owners = count() < group_.size() ? backend.Allocate(count() * bytes) : all;
  votes_.Barrier(fmt::format("gather {} bytes", bytes));
  if (bytes == 0) return all;
  votes_.RunCollective([&] { group_.AllGather(placement_, own->data(), all->data(), bytes); });
  for (int i = 0; of_owners != all && i < count(); ++i) {
    backend.Copy(static_cast<char*>(of_owners->data()) + i * bytes,
                 static_cast<char*>(all->data()) + owners_[i] * bytes, bytes);
  }
  return of_owners;
}

void GroupCommunicator::Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) {
  if (!std::ranges::binary_search(owners_, group_.rank())) {
    backend.Zero(numbers.data(), numbers.size_bytes());
  }
  votes_.Barrier(fmt::format("sum {} numbers", numbers.size()));
  if (numbers.empty()) return;
  pending_.push_back(owner);
  votes_.RunCollective([&] { group_.StartAllReduce(placement_, numbers); });
}

void GroupCommunicator::JoinPending() {
  const std::vector<Buffer> joined = std::exchange(pending_, {});
  if (!joined.empty()) votes_.RunCollective([&] { group_.Join(placement_); });
}

}  // namespace lossd
