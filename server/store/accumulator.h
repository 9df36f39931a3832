// A gradient summed over several steps.
#pragma once

#include "kernels/arrays.h"

namespace lossd {

// The fp32 sum and its number of terms. Not thread-safe: a thread must wait for its device work on
// the sum to end before another thread uses it.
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
