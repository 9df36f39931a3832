// The ranks that a host's first process starts.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "server/shard/options.h"

namespace lossd::shard {

// The child processes of a Host. The system kills them if the thread that started them ends,
// however that happens.
class Processes {
 public:
  Processes() = default;
  Processes(const Processes&) = delete;
  ~Processes() { End(Clock::now()); }

  // Runs this program again, with more variables in its environment. Call it before there are other
  // threads.
  void Start(const std::vector<std::string>& arguments,
             const std::vector<std::pair<std::string, std::string>>& environment);
  // Throws if one has ended.
  void Check() const;
  // Waits until the deadline, then kills those that are left.
  void End(Clock::time_point deadline);

 private:
  std::vector<pid_t> children_;
};

}  // namespace lossd::shard
