#include "bench/load/model.h"

#include <cmath>
#include <random>

namespace lossd::load {
namespace {

// Between the starts of two rows. At 1, a wrong row could pass for a wrong column.
constexpr int64_t kStep = 3;
constexpr double kLogitDeviation = 2;

Vector Draw(std::mt19937_64& engine, int64_t count, double deviation, DType dtype) {
  std::normal_distribution<float> normal(0, deviation);
  Vector values(count);
  for (double& value : values) value = RoundTo(dtype, normal(engine));
  return values;
}

}  // namespace

Model::Model(uint64_t seed, int version, int64_t hidden, int64_t vocab, DType dtype)
    : vocab_(vocab), width_(hidden), dtype_(dtype) {
  std::mt19937_64 engine(seed);
  for (int kind = 0; kind < kKinds; ++kind) hidden_.push_back(Draw(engine, hidden, 1, dtype));
  // Near enough to the first version for one batch's old log-probabilities to suit both.
  const double deviation = kLogitDeviation / std::sqrt(hidden) * std::pow(0.9, version);
  pool_ = Draw(engine, kStep * vocab + hidden, deviation, dtype);

  logits_.assign(kKinds, Vector(vocab));
#pragma omp parallel for
  for (int64_t id = 0; id < vocab; ++id) {
    const double* row = WeightRow(id).data();
    for (int kind = 0; kind < kKinds; ++kind) {
      const double* state = hidden_[kind].data();
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < hidden; ++i) sum += row[i] * state[i];
      logits_[kind][id] = sum;
    }
  }
}

std::span<const double> Model::WeightRow(int64_t id) const {
  return std::span(pool_).subspan(kStep * id, width_);
}

Vector Model::Combine(const Vector& factors) const {
  constexpr int64_t kBlock = 256;
  Vector sums(width_);
#pragma omp parallel for
  for (int64_t first = 0; first < width_; first += kBlock) {
    const int64_t count = std::min(kBlock, width_ - first);
    double* to = sums.data() + first;
    for (int64_t id = 0; id < vocab_; ++id) {
      const double* row = WeightRow(id).data() + first;
      const double factor = factors[id];
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] += factor * row[i];
    }
  }
  return sums;
}

Tensor Model::Weight() const {
  const Tensor pool = HostTensor(dtype_, {std::ssize(pool_)}, pool_);
  Tensor weight{dtype_, {vocab_, width_}};
  weight.owner = AllocateOnHost(weight.bytes());
  weight.data = weight.owner->data();
  const int64_t size = SizeOf(dtype_);
#pragma omp parallel for
  for (int64_t id = 0; id < vocab_; ++id) {
    std::memcpy(static_cast<char*>(weight.data) + id * width_ * size,
                static_cast<const char*>(pool.data) + kStep * id * size, width_ * size);
  }
  return weight;
}

}  // namespace lossd::load
