// The requests that the soak's clients choose from, each with its right answer.
#pragma once

#include <deque>

#include "bench/load/batch.h"

namespace lossd::soak {

// A weight in two versions.
struct Weights {
  std::string name;
  std::vector<load::Model> models;
  std::vector<Tensor> versions;  // empty tensors for a loss without a head
};

struct Dish {
  static constexpr int kEither = 2;

  std::string label;
  const load::LossCase& loss;
  load::Wanted wanted;
  bool small;  // enough for any plan, on either of the server's workers
  const Weights& trained;
  const Weights& frozen;
  std::vector<load::Batch> batches;  // right for version 0 alone, for 1 alone, and for kEither
};

// Every loss in every type, and sizes that take each way to the server and each of its workers.
// Any thread may read it.
class Menu {
 public:
  Menu(Device device, uint64_t seed);

  const std::deque<Dish>& dishes() const { return dishes_; }
  const std::vector<double>& shares() const { return shares_; }

 private:
  const Weights& WeightsOf(const load::Workload& workload, bool frozen);
  void Add(const load::Workload& workload, load::Wanted wanted);

  const uint64_t seed_;
  const std::unique_ptr<Backend> backend_;
  std::map<std::string, Weights> weights_;
  std::deque<Dish> dishes_;
  std::vector<double> shares_;
};

}  // namespace lossd::soak
