// The engine's own forms of Context, Result, Gradients and Step. They add what a server needs to
// overlap transfers with computing, to shard, and to fill its metrics.
#pragma once

#include "kernels/communicator.h"
#include "lossd/executor.h"

namespace lossd {

class Loss;
class Votes;
struct Scores;

struct EngineContext : Context {
  // Set while inputs are arriving: returns once the first `bytes` of one are in place.
  std::function<void(const std::string& input, int64_t bytes)> await = nullptr;
  // Rows cross a network during the call. They are then taken in small blocks, and Backward says
  // when each block of the hidden gradient is ready.
  bool streamed = false;
  // May give a gradient, which has only a type and a shape, the memory in which it will leave.
  std::function<void(const std::string& input, Tensor& gradient)> place = nullptr;
  // Both are set if the heads are slices. The other ranks then make the same call.
  Communicator* communicator = nullptr;
  Votes* votes = nullptr;
  // The trainer is in another process, and the caller reads EngineResult::scores.
  bool served = false;
  // A sampled Backward may return entries in place of the weight's gradient. See EntryNames.
  bool accept_entries = false;
};

// The first `bytes` of a gradient are final at `event`.
struct Milestone {
  std::string input;
  int64_t bytes;
  std::shared_ptr<const Event> event;
};

struct EngineGradients : Gradients {
  std::vector<Milestone> milestones = {};  // in stream order; only if streamed
  double flops = 0;                        // of the GEMMs, over all ranks
};

class EngineStep : public Step {
 public:
  virtual EngineGradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                                   const EngineContext& context) = 0;
  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                     const Context& context) final {
    EngineGradients gradients = Backward(inputs, upstream, EngineContext{context});
    return {std::move(gradients.tensors), std::move(gradients.report)};
  }
};

struct EngineResult {
  // As in Result.
  TensorMap outputs;
  v1::Report report = {};
  std::vector<std::string> warnings = {};
  std::shared_ptr<EngineStep> step = nullptr;

  // For metrics. If the call is served, the scores are ready in stream order.
  std::shared_ptr<const Loss> loss = nullptr;
  std::shared_ptr<const Scores> scores = nullptr;
  double flops = 0;  // of the GEMMs, over all ranks
  // If set, outputs and scores are ready at this event. The stream goes on past it, with work for
  // Backward that reads the inputs.
  std::shared_ptr<const Event> ready = nullptr;
};

}  // namespace lossd
