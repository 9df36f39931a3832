// The servers that a client may use, and what keeps a move between them safe.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"

namespace lossd {

// Splits at commas. Refuses an empty part.
std::vector<std::string> SplitAddresses(const std::string& text);

// The order of preference among the servers, and where each named head was last seen. Owned by the
// Session. Thread-safe.
class Replicas {
 public:
  // Without a `rank`, the environment's RANK counts, or else 0.
  Replicas(const std::string& addresses, std::optional<int> rank);

  // In the order in which to try them.
  std::vector<std::string> InOrder() const;
  int rank() const { return rank_; }
  bool several() const { return several_; }
  // From now on, a preferred address is tried first, and an avoided one last.
  void Prefer(const std::string& address);
  void Avoid(const std::string& address);

  // A name means the same on two replicas only if its head's id does. So the client remembers
  // where it last saw each name, and asks any other replica for that very id.
  void NoteHead(const std::string& address, const std::string& name, const std::string& id);
  // As NoteHead, but leaves alone what was seen on another replica.
  void NoteListed(const std::string& address, const std::string& name, const std::string& id);

  struct Seen {
    std::string address;
    std::string id;
  };
  // Nothing if the name was last seen at `address`, whose latest version is then the right one.
  std::optional<Seen> SeenElsewhere(const std::string& address, const std::string& name) const;

 private:
  const int rank_;
  mutable Mutex mutex_;
  std::vector<std::string> order_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Seen> heads_ ABSL_GUARDED_BY(mutex_);
  const bool several_;
};

}  // namespace lossd
