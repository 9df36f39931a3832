// One request's inputs, drawn once and sent many times.
#pragma once

#include "bench/load/expected.h"
#include "bench/load/settings.h"

namespace lossd::load {

class Batch {
 public:
  // `tables` has one entry for each version of the head.
  Batch(const Workload& workload, const Settings& settings, const std::vector<RowTable>& tables,
        uint64_t seed, Backend& backend);

  int64_t tokens() const { return tokens_; }
  const TensorMap& upstream() const { return upstream_; }

  // The weights are unread if the loss has no head.
  Request With(const Tensor& weight, const Tensor& other_weight) const;

  // What is wrong with a reply, unless it is right in all its parts for one version of the head.
  std::optional<std::string> Fault(const TensorMap& outputs, const TensorMap& gradients,
                                   Backend& backend) const;

 private:
  const LossCase& loss_;
  Wanted wanted_;
  int64_t tokens_;
  Given given_;
  std::string weight_input_;  // empty if the loss has no head
  TensorMap upstream_;
  std::vector<Expected> expected_;
};

}  // namespace lossd::load
