// A synthetic head and hidden states whose exact logits are cheap to know at any size.
//
// Every position holds one of kKinds hidden states, so the reference multiplies kKinds rows by the
// head while the server multiplies them all. The head's rows are windows into one random
// sequence, so a GiB of weights takes no time to draw and no memory to remember.
#pragma once

#include <span>
#include <vector>

#include "base/float16.h"
#include "lossd/tensor.h"

namespace lossd::load {

using Vector = std::vector<double>;

inline constexpr int kKinds = 7;

class Model {
 public:
  // All values are exact in `dtype`. Versions of one seed share their hidden states.
  Model(uint64_t seed, int version, int64_t hidden, int64_t vocab, DType dtype);

  int64_t vocab() const { return vocab_; }
  std::span<const double> Hidden(int kind) const { return hidden_[kind]; }
  std::span<const double> WeightRow(int64_t id) const;
  const Vector& Logits(int kind) const { return logits_[kind]; }

  // The sum over ids of factors[id] * WeightRow(id).
  Vector Combine(const Vector& factors) const;

  // [V, H], on the host.
  Tensor Weight() const;

 private:
  int64_t vocab_;
  int64_t width_;
  DType dtype_;
  Vector pool_;
  std::vector<Vector> hidden_;
  std::vector<Vector> logits_;
};

}  // namespace lossd::load
