// Computes losses in this process, on the device that each call names.
#pragma once

#include <cstdint>
#include <memory>

#include "lossd/executor.h"

namespace lossd {

class StepRunner;

// A server's, which has its device to itself.
inline constexpr int64_t kDefaultWorkspace = int64_t{5} << 30;

class Engine : public Executor {
 public:
  // Each step gets a workspace that suits its sizes: see docs/python.md.
  Engine();
  // On each device, a step uses at most `workspace_bytes` beyond its inputs and gradients.
  explicit Engine(int64_t workspace_bytes);
  ~Engine() override;

  Result Forward(const Request& request, const Context& context) override;

  // 0 if each step gets its own.
  int64_t workspace_bytes() const;
  // What open steps hold, over all devices.
  int64_t kept_bytes() const;

 private:
  std::unique_ptr<StepRunner> runner_;
};

}  // namespace lossd
