// Computes losses in this process, on the device that each call names.
#pragma once

#include <mutex>

#include "lossd/executor.h"

namespace lossd {

// A server then gives cached memory back. It is longer than the gap between a Forward and its
// Backward usually is.
inline constexpr int kIdleSecondsBeforeTrim = 2;

class Workspace;

inline constexpr int64_t kDefaultWorkspace = int64_t{5} << 30;

class Engine : public Executor {
 public:
  // On each device, a step uses at most `workspace_bytes` beyond its inputs and gradients.
  explicit Engine(int64_t workspace_bytes = kDefaultWorkspace)
      : workspace_bytes_(workspace_bytes) {}

  Result Forward(const Request& request, const Context& context) override;

  int64_t workspace_bytes() const { return workspace_bytes_; }
  // What open steps hold, over all devices.
  int64_t kept_bytes() const;

 private:
  std::shared_ptr<Workspace> WorkspaceOf(Device device);

  const int64_t workspace_bytes_;
  mutable std::mutex mutex_;
  std::map<Device, std::shared_ptr<Workspace>> workspaces_;  // guarded by mutex_
};

}  // namespace lossd
