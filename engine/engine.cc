#include "lossd/engine.h"

#include "engine/group/step.h"
#include "engine/runner.h"

namespace lossd {

Engine::Engine() : runner_(std::make_unique<StepRunner>(std::nullopt)) {}
Engine::Engine(int64_t workspace_bytes) : runner_(std::make_unique<StepRunner>(workspace_bytes)) {}
Engine::~Engine() = default;

Result Engine::Forward(const Request& request, const Context& context) {
  EngineResult result = context.vocab_group != nullptr
                            ? ForwardOverGroup(*runner_, request, context)
                            : runner_->Forward(request, {context});
  return {std::move(result.outputs), std::move(result.report), std::move(result.warnings),
          std::move(result.step)};
}

int64_t Engine::workspace_bytes() const { return runner_->workspace_bytes(); }
int64_t Engine::kept_bytes() const { return runner_->kept_bytes(); }

}  // namespace lossd
