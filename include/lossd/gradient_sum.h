// Sums a weight's gradient on the server over micro-batches, so that it comes back once.
//
//   GradientSum sum;
//   for (all but the last micro-batch) sum.Add(*result.step, "lin_weight", inputs, upstream,
//   context); gradients = sum.Collect(*result.step, "lin_weight", dtype, inputs, upstream,
//   context);
#pragma once

#include "lossd/executor.h"

namespace lossd {

class Connection;

// The sum is fp32, and so is each term if its Forward asked for a float32 gradient. After a failure
// that may have lost or doubled a term, every call throws until Discard. For one thread at a time.
class GradientSum {
 public:
  GradientSum() = default;
  GradientSum(const GradientSum&) = delete;
  GradientSum& operator=(const GradientSum&) = delete;
  ~GradientSum() { Discard(); }

  // Step::Backward for a step of a Client, less the gradient of the weight `input`.
  Gradients Add(Step& step, const std::string& input, const TensorMap& inputs,
                const TensorMap& upstream, const Context& context);
  // Step::Backward, with the sum added to the gradient of `input`. The sum is then empty.
  Gradients Collect(Step& step, const std::string& input, DType dtype, const TensorMap& inputs,
                    const TensorMap& upstream, const Context& context);

  int64_t terms() const { return terms_; }
  bool lost() const { return lost_; }
  void Discard();

 private:
  Gradients Run(Step& step, const std::string& input, std::optional<DType> collect,
                const TensorMap& inputs, const TensorMap& upstream, const Context& context);
  void Release();

  std::shared_ptr<Connection> connection_;
  uint64_t id_ = 0;
  int64_t terms_ = 0;
  std::string head_;  // the id of the weight
  bool lost_ = false;
};

}  // namespace lossd
