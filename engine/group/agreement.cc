#include "engine/group/agreement.h"

#include <algorithm>

#include "base/fail.h"

namespace lossd {
namespace {

uint64_t HashOnHost(const void* data, int64_t bytes) {
  return OpenBackend({})->Hash(data, bytes, 0).low;
}

}  // namespace

std::string Fingerprint(Backend& backend, const Tensor& tensor) {
  const std::string layout = fmt::format("{} {}", NameOf(tensor.dtype), Describe(tensor.shape));
  if (!tensor.device.is_cpu() && tensor.device != backend.device()) {
    return fmt::format("{} on {}", layout, tensor.device.name());  // The step refuses it.
  }
  const uint64_t hash = tensor.device.is_cpu() ? HashOnHost(tensor.data, tensor.bytes())
                                               : backend.Hash(tensor.data, tensor.bytes(), 0).low;
  return fmt::format("{} with hash {:016x}", layout, hash);
}

uint64_t DigestOf(const Facts& facts) {
  std::string text;
  for (const auto& [name, fact] : facts) text += fmt::format("{}\n{}\n", name, fact);
  return HashOnHost(text.data(), std::ssize(text));
}

void RefuseDifference(GroupVotes& votes, const Facts& facts, std::string_view advice) {
  // Walks the names that any rank has, in order. No name is empty.
  for (auto next = facts.begin();;) {
    std::vector<std::string> names =
        votes.AllGather("next name", next != facts.end() ? next->first : "");
    std::erase(names, "");
    if (names.empty()) Refuse("vocab_group: got different calls, want the same on every rank");
    const std::string name = std::ranges::min(names);
    const bool given = next != facts.end() && next->first == name;
    const std::vector<std::string> all =
        votes.AllGather("its value", given ? (next++)->second : "nothing");
    const auto other = std::ranges::find_if(all, [&](const auto& each) { return each != all[0]; });
    if (other == all.end()) continue;
    Refuse("{}: got {} on rank 0 and {} on rank {}, want the same on every rank of vocab_group; {}",
           name, all[0], *other, other - all.begin(), advice);
  }
}

}  // namespace lossd
