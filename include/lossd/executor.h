// The interface that the engine and the client of a server share.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lossd/memory.h"
#include "lossd/tensor.h"
#include "lossd/v1/losses.pb.h"
#include "lossd/v1/step.pb.h"
#include "lossd/vocab_group.h"

namespace lossd {

// One call of one loss. losses.proto names each loss's inputs and outputs.
struct Request {
  v1::Loss loss;
  // Hidden states and heads are on the context's device. Other inputs are there or on the host.
  TensorMap inputs;
  // The inputs that need a gradient, each with the type to return: float32 or the input's own.
  std::map<std::string, DType> gradients = {};
  v1::Execution execution = {};
  std::optional<v1::Sampling> sampling = std::nullopt;  // without it or `fp8`, gradients are exact
  bool scores_only = false;  // See Call in service.proto. SequenceGroup sets it.
  std::optional<v1::Fp8> fp8 = std::nullopt;
};

struct Context {
  Placement placement = {};
  // Polled on the calling thread. Once it returns true, the call ends with kCancelled.
  std::function<bool()> interrupted = nullptr;
  // For an Engine, in both passes: weights and biases are this rank's rows, in rank order. All
  // ranks make the call with the same other inputs, and get whole outputs and the whole hidden
  // gradient.
  VocabGroup* vocab_group = nullptr;

  void CheckInterrupt() const;
};

struct Gradients {
  TensorMap tensors;  // by input name, on the context's device, ready in stream order
  v1::Report report;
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
};

// Thread-safe. Failures throw Error and leave nothing held.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual Result Forward(const Request& request, const Context& context) = 0;
};

}  // namespace lossd
