// What the plans that estimate their gradients' error share.
#pragma once

#include <algorithm>

#include "engine/scorers/bound_model.h"

namespace lossd {

// Every rank's value, on the host. Waits.
template <class T>
std::vector<T> FromAll(const BoundModel& model, const DeviceArray<T>& own) {
  std::vector<T> all(model.communicator != nullptr ? model.communicator->count() : 1);
  const Buffer gathered = model.communicator != nullptr
                              ? model.communicator->Gather(model.backend, own.buffer(), sizeof(T))
                              : own.buffer();
  model.backend.Download(all.data(), gathered->data(), all.size() * sizeof(T));
  return all;
}

// The relative error of rounding to a type, root mean square.
inline double RoundingOf(DType dtype) {
  return dtype == DType::kBF16 ? 1.7e-3 : dtype == DType::kF16 ? 2.1e-4 : 0;
}

// `square` is the noisy gradient's, and so includes the variance.
inline double RelativeVariance(double variance, double square) {
  return square == 0 ? 0 : variance / std::max(square - variance, square / 100);
}

}  // namespace lossd
