// Sums a weight's gradient on the server over micro-batches, so that it comes back once.
//
//   GradientSum sum;
//   for (all but the last micro-batch) sum.Add(*result.step, "lin_weight", inputs, upstream,
//   context); gradients = sum.Collect(*result.step, "lin_weight", dtype, inputs, upstream,
//   context);
#pragma once

#include "lossd/executor.h"

namespace lossd {

// The sum is fp32, and so is each term if its Forward asked for a float32 gradient. After a failure
// that may have lost or doubled a term, every call throws until Discard. If the server is shutting
// down, the next call fetches the sum into host memory, and the rest is summed on another replica
// or after the restart. Thread-safe: calls take turns.
class GradientSum {
 public:
  GradientSum();
  GradientSum(const GradientSum&) = delete;
  GradientSum& operator=(const GradientSum&) = delete;
  ~GradientSum();

  // Step::Backward for a step of a Client, less the gradient of the weight `input`.
  Gradients Add(Step& step, const std::string& input, const TensorMap& inputs,
                const TensorMap& upstream, const Context& context);
  // Step::Backward, with the sum added to the gradient of `input`. The sum is then empty.
  Gradients Collect(Step& step, const std::string& input, DType dtype, const TensorMap& inputs,
                    const TensorMap& upstream, const Context& context);

  // These three never wait for a call. One that is under way when the sum is discarded throws.
  int64_t terms() const;
  bool lost() const;
  void Discard();

 private:
  struct State;

  Gradients Run(Step& step, const std::string& input, std::optional<DType> collect,
                const TensorMap& inputs, const TensorMap& upstream, const Context& context);

  std::unique_ptr<State> state_;
};

}  // namespace lossd
