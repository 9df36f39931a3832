#include "engine/losses/sets.h"

#include "base/fail.h"

namespace lossd {

void ReadScoreIds(Task& task, Inputs& inputs, const std::string& name) {
  task.sets.scores = inputs.IdsEach(name, task.shape, kMostScoreIds);
  task.sets.score_ids = name;
}

void ReadSupport(Task& task, Inputs& inputs, const std::string& name,
                 const std::string& target_ids) {
  if (!inputs.Has(name)) return;
  inputs.IdsEach(name, task.shape, kWidestSupport);
  task.sets.support_ids = name;
  task.sets.target_ids = target_ids;
}

void ReadTemperatures(Task& task, Inputs& inputs, const std::string& name) {
  if (!inputs.Has(name)) return;
  const std::vector<double> values = inputs.Numbers(name, {task.shape});
  task.temperatures.reserve(task.rows());
  for (const int32_t position : task.positions) {
    const float value = task.temperatures.emplace_back(values[position]);
    if (!(value > 0 && std::isnormal(value))) {
      Refuse("{}{}: got {}, want a finite number above 0", name,
             DescribeIndex(task.shape, position), values[position]);
    }
  }
}

}  // namespace lossd
