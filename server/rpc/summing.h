// One Backward's use of an accumulator.
#pragma once

#include "lossd/v1/service.pb.h"
#include "server/rpc/leases.h"

namespace lossd {

// Has the sum to itself. The device must be done with it before this is destroyed.
class Summing {
 public:
  // Refuses unless the sum has exactly the terms that the client expects.
  Summing(const v1::Accumulation& order, const OpenStep& open, Lease& lease, Admission& admission);
  Summing(const Summing&) = delete;
  ~Summing();

  // Moves the input's gradient into the sum, or replaces it by the total.
  void Apply(Backend& backend, TensorMap& gradients);

 private:
  const v1::Accumulation& order_;
  Lease& lease_;
  std::shared_ptr<Sum> sum_;
  std::unique_lock<std::mutex> lock_;
  bool collected_ = false;
};

}  // namespace lossd
