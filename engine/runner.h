// The engine as a server drives it. Engine, the public class, wraps it.
#pragma once

#include "base/mutex.h"
#include "engine/context.h"

namespace lossd {

// A server then gives cached memory back. It is longer than the gap between a Forward and its
// Backward usually is.
inline constexpr int kIdleSecondsBeforeTrim = 2;

class Workspace;

// Checks a request, makes its step and runs its Forward. Owns one Workspace for each device, which
// open steps share. Thread-safe.
class StepRunner {
 public:
  // Without a limit, each step gets the DefaultWorkspace for its sizes.
  explicit StepRunner(std::optional<int64_t> workspace_bytes) : workspace_bytes_(workspace_bytes) {}

  EngineResult Forward(const Request& request, const EngineContext& context);

  int64_t workspace_bytes() const { return workspace_bytes_.value_or(0); }
  // What open steps hold, over all devices.
  int64_t kept_bytes() const;

 private:
  std::shared_ptr<Workspace> WorkspaceOf(Device device);

  const std::optional<int64_t> workspace_bytes_;
  mutable Mutex mutex_;
  std::map<Device, std::shared_ptr<Workspace>> workspaces_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
