// What the server holds for each connected client.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "server/engine/executor.h"
#include "server/engine/heads.h"

namespace lossd {

// A step with the inputs that its Backward will read.
struct OpenStep {
  std::shared_ptr<Step> step;
  TensorMap inputs;
  std::vector<std::shared_ptr<const Head>> heads;
};

// Thread-safe. A call in flight keeps its lease alive, and all is freed when the last one ends.
class Lease {
 public:
  // Makes `head` the most recently used, and lets go of the oldest beyond four: enough for a
  // policy, a reference and a teacher.
  void Hold(std::shared_ptr<const Head> head);
  void LetGo(const std::string& head_id);

  uint64_t Add(OpenStep step);
  // Empty if there is no such step.
  std::optional<OpenStep> Take(uint64_t id);
  int64_t steps() const;

 private:
  mutable std::mutex mutex_;
  std::list<std::shared_ptr<const Head>> heads_;  // guarded by mutex_; newest first
  std::map<uint64_t, OpenStep> steps_;            // guarded by mutex_
  uint64_t last_step_ = 0;                        // guarded by mutex_
};

// Thread-safe.
class Leases {
 public:
  // The id is random, so one from before a restart is never taken for another's.
  std::string Open();
  void Close(const std::string& id);
  // Throws kNotFound.
  std::shared_ptr<Lease> Find(const std::string& id) const;
  std::vector<std::shared_ptr<Lease>> List() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Lease>> leases_;  // guarded by mutex_
};

}  // namespace lossd
