// Computes losses in this process, on the device that each call names.
#pragma once

#include <cstdint>
#include <memory>

#include "lossd/executor.h"

namespace lossd {

class StepRunner;

inline constexpr int64_t kDefaultWorkspace = int64_t{5} << 30;

class Engine : public Executor {
 public:
  // On each device, a step uses at most `workspace_bytes` beyond its inputs and gradients.
  explicit Engine(int64_t workspace_bytes = kDefaultWorkspace);
  ~Engine() override;

  Result Forward(const Request& request, const Context& context) override;

  int64_t workspace_bytes() const;
  // What open steps hold, over all devices.
  int64_t kept_bytes() const;

 private:
  std::unique_ptr<StepRunner> runner_;
};

}  // namespace lossd
