#include "client/cpp/replicas.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "base/fail.h"

namespace lossd {
namespace {

int RankOfEnvironment() {
  const char* text = std::getenv("RANK");
  int rank = 0;
  if (text != nullptr) std::from_chars(text, text + std::strlen(text), rank);
  return std::max(rank, 0);
}

// Ranks take the replicas in turn. Those that share one differ in their second choice, so that its
// failure does not double another's load.
std::vector<std::string> OrderFor(std::vector<std::string> order, int rank) {
  if (rank < 0) Refuse("rank: got {}, want 0 or more", rank);
  const int count = std::ssize(order);
  std::rotate(order.begin(), order.begin() + rank % count, order.end());
  if (count > 2) {
    std::rotate(order.begin() + 1, order.begin() + 1 + rank / count % (count - 1), order.end());
  }
  return order;
}

}  // namespace

std::vector<std::string> SplitAddresses(const std::string& text) {
  std::vector<std::string> addresses;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    std::string address = text.substr(begin, end - begin);
    address.erase(0, address.find_first_not_of(' '));
    address.erase(address.find_last_not_of(' ') + 1);
    if (address.empty()) {
      Refuse("address: got {}, want HOST:PORT or unix:PATH, or several with commas between them",
             text.empty() ? "nothing" : "'" + text + "'");
    }
    if (std::ranges::count(addresses, address) == 0) addresses.push_back(std::move(address));
    begin = end + 1;
  }
  return addresses;
}

Replicas::Replicas(const std::string& addresses, std::optional<int> rank)
    : rank_(rank ? *rank : RankOfEnvironment()),
      order_(OrderFor(SplitAddresses(addresses), rank_)),
      several_(order_.size() > 1) {}

std::vector<std::string> Replicas::InOrder() const {
  const MutexLock lock(mutex_);
  return order_;
}

void Replicas::Prefer(const std::string& address) {
  const MutexLock lock(mutex_);
  std::rotate(order_.begin(), std::ranges::find(order_, address), order_.end());
}

void Replicas::Avoid(const std::string& address) {
  const MutexLock lock(mutex_);
  std::ranges::stable_partition(order_, [&](const std::string& each) { return each != address; });
}

void Replicas::NoteHead(const std::string& address, const std::string& name,
                        const std::string& id) {
  const MutexLock lock(mutex_);
  if (several_) heads_[name] = {address, id};
}

void Replicas::NoteListed(const std::string& address, const std::string& name,
                          const std::string& id) {
  const MutexLock lock(mutex_);
  if (!several_) return;
  Seen& seen = heads_.try_emplace(name, Seen{address, id}).first->second;
  if (seen.address == address) seen.id = id;
}

std::optional<Replicas::Seen> Replicas::SeenElsewhere(const std::string& address,
                                                      const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = heads_.find(name);
  if (found == heads_.end() || found->second.address == address) return std::nullopt;
  return found->second;
}

}  // namespace lossd
