// Small inputs, for the tests and the fuzzers.
#pragma once

#include <random>

#include "kernels/arrays.h"
#include "lossd/calls.h"

namespace lossd {

// Values that every compute type holds exactly.
inline Tensor Random(DType dtype, const Shape& shape, int seed) {
  std::mt19937 engine(seed);
  std::vector<double> values(Elements(shape));
  for (double& value : values) value = (static_cast<int>(engine() % 129) - 64) / 64.0;
  return HostTensor(dtype, shape, values);
}

inline Tensor Numbers(DType dtype, const Shape& shape, const std::vector<double>& values) {
  return HostTensor(dtype, shape, values);
}

inline std::vector<Request> OneOfEachLoss(Backend& backend) {
  const auto model = [&](Shape shape, int seed) {
    shape.push_back(8);
    return calls::ModelInputs{OnDevice(backend, Random(DType::kBF16, shape, seed)),
                              OnDevice(backend, Random(DType::kBF16, {11, 8}, seed + 1))};
  };
  const auto policy = model({2, 3}, 1);
  const auto reference = model({2, 3}, 3);
  const auto student = model({3}, 5);
  const auto teacher = model({3}, 7);
  const Tensor grid = Numbers(DType::kI64, {2, 3}, {1, 2, -100, 10, -100, 0});
  const Tensor mask = Numbers(DType::kBool, {2, 3}, {1, 1, 0, 1, 0, 1});
  const Tensor labels = Numbers(DType::kI32, {3}, {7, -100, 0});
  const Tensor sides = Numbers(DType::kF32, {2}, {1, 0});
  const Tensor top_ids = Numbers(DType::kI32, {2, 3, 2}, {1, 4, 2, 2, 0, 0, 9, -1, 0, 0, 5, 0});
  const Tensor top_logp = Numbers(DType::kF32, {2, 3, 2}, std::vector(12, -1.5));
  const Tensor logp = Numbers(DType::kF32, {2, 3}, std::vector(6, -2.0));
  return {
      calls::Logprobs({}, policy, grid, mask),
      calls::Grpo({}, policy, {grid, mask, sides, {}, {}, reference}),
      calls::Dpo({}, policy, grid, reference),
      calls::Cpo({}, policy, grid),
      calls::Simpo({}, policy, grid),
      calls::Orpo({}, policy, grid, grid),
      calls::Kto({}, policy, grid, sides, {}, Scalar(0.5)),
      calls::LinearCrossEntropy({}, student, labels),
      calls::DistilJsd({}, student, teacher, labels),
      calls::DistilCosine({}, student, teacher, labels),
      calls::LinearJsd({}, student, teacher, labels),
      calls::Divergence({}, policy, reference, mask),
      calls::CrossEntropy({}, student.hidden, labels),
      calls::KlDiv({}, student.hidden, teacher.hidden),
      calls::Jsd({}, student.hidden, teacher.hidden, labels),
      calls::Tvd({}, student.hidden, teacher.hidden, labels),
      calls::LinearKlDiv({}, student, OnDevice(backend, Random(DType::kF32, {3, 11}, 9)), labels),
      calls::CeTvd({}, student.hidden, teacher.hidden, labels),
      calls::TopKDistillation({}, policy, {top_ids, top_logp}, grid),
      calls::ScoreCentering({}, policy, {grid, mask, sides, logp, top_ids, top_logp})};
}

}  // namespace lossd
