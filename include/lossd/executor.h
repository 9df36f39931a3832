// The interface that the engine and the client of a server share.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "lossd/tensor.h"
#include "lossd/v1/losses.pb.h"
#include "lossd/v1/step.pb.h"

namespace lossd {

class Loss;
class Ranks;
struct Scores;

// One call of one loss. losses.proto names each loss's inputs and outputs.
struct Request {
  v1::Loss loss;
  // Hidden states and heads are on the context's device. Other inputs are there or on the host.
  TensorMap inputs;
  // The inputs that need a gradient, each with the type to return: float32 or the input's own.
  std::map<std::string, DType> gradients = {};
  v1::Execution execution = {};
  std::optional<v1::Sampling> sampling = std::nullopt;  // without it, gradients are exact
};

struct Context {
  Placement placement = {};
  // Polled on the calling thread. Once it returns true, the call ends with kCancelled.
  std::function<bool()> interrupted = nullptr;

  // The engine's alone, for a server that overlaps transfer with computing.
  // Set while inputs are arriving: returns once the first `bytes` of one are in place.
  std::function<void(const std::string& input, int64_t bytes)> await = nullptr;
  // Rows are taken in small blocks, and Backward says when each block of the gradient is ready.
  bool piecewise = false;
  // May give a gradient, which has only a type and a shape, the memory in which it will leave.
  std::function<void(const std::string& input, Tensor& gradient)> place = nullptr;
  // Set if the heads are slices. The other ranks then make the same call.
  Ranks* ranks = nullptr;
  // The trainer is in another process, and the caller reads Result::scores.
  bool served = false;
  // A sampled Backward may return entries in place of the weight's gradient. See EntryNames.
  bool accept_entries = false;

  void CheckInterrupt() const;
};

// The first `bytes` of a gradient are final at `event`.
struct Milestone {
  std::string input;
  int64_t bytes;
  std::shared_ptr<const Event> event;
};

struct Gradients {
  TensorMap tensors;  // by input name, on the context's device, ready in stream order
  v1::Report report;
  std::vector<Milestone> milestones = {};  // in stream order; only with Context::piecewise
};

// A Forward that waits for its Backward. It holds no pointer into the caller's memory.
class Step {
 public:
  virtual ~Step() = default;

  // The inputs that Backward may read again.
  virtual std::vector<std::string> Needs() const = 0;

  // `inputs` are Forward's, perhaps at other addresses. `upstream` has the gradients of the
  // differentiable outputs; one left out is zero. May be called more than once, but not twice at
  // once.
  virtual Gradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                             const Context& context) = 0;
};

struct Result {
  TensorMap outputs;  // each on the host or on the context's device
  v1::Report report;
  std::vector<std::string> warnings;
  std::shared_ptr<Step> step;  // null unless gradients were asked for
  // The engine's alone, for metrics. With Context::served, the scores are ready in stream order.
  std::shared_ptr<const Loss> loss = nullptr;
  std::shared_ptr<const Scores> scores = nullptr;
  // If set, outputs and scores are ready here already, and the stream goes on to read the inputs.
  std::shared_ptr<const Event> ready = nullptr;
};

// Thread-safe. Failures throw Error and leave nothing held.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual Result Forward(const Request& request, const Context& context) = 0;
};

}  // namespace lossd
