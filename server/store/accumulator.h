// A gradient summed over several steps.
#pragma once

#include "kernels/arrays.h"

namespace lossd {

// For one thread at a time, which waits for the device before it lets another in.
class Accumulator {
 public:
  int64_t terms() const { return terms_; }

  // Adds all of `gradient`, which is on the backend's device and is used up, or throws and adds
  // nothing.
  void Add(Backend& backend, Tensor gradient);

  // The sum plus `last`, rounded once.
  Tensor Total(Backend& backend, const Tensor& last, DType dtype) const;

 private:
  void RequireSameShape(const Tensor& gradient) const;

  Tensor sum_;  // fp32
  int64_t terms_ = 0;
};

}  // namespace lossd
