#include "engine/losses/given_top_k.h"

#include <cmath>
#include <utility>

#include "base/fail.h"
#include "engine/losses/sets.h"

namespace lossd {

GivenTopK::GivenTopK(Task& task, Inputs& inputs, const std::string& ids, const std::string& logps) {
  ReadScoreIds(task, inputs, ids);
  width_ = task.sets.scores;
  Shape shape = task.shape;
  shape.push_back(width_);
  const std::vector<int64_t> all_ids = inputs.Integers(ids, shape);
  const std::vector<double> all_logps = inputs.Numbers(logps, {shape});

  entries_.reserve(task.rows() * width_);
  std::vector<int32_t> last_row_of(task.model.vocab, -1);
  for (int32_t row = 0; row < task.rows(); ++row) {
    const int64_t first = task.positions[row] * width_;
    double rest = 1;
    double highest = 0;
    int32_t likeliest = 0;
    for (int32_t slot = 0; slot < width_; ++slot) {
      const int64_t id = all_ids[first + slot];
      if (id < -1 || id >= task.model.vocab) {
        Refuse("{}{}: got {}, want a token id in [0, {}) or -1", ids,
               DescribeIndex(shape, first + slot), id, task.model.vocab);
      }
      if (id < 0 || std::exchange(last_row_of[id], row) == row) continue;
      const double logp = all_logps[first + slot];
      const double prob = std::exp(logp);
      entries_.push_back({slot, static_cast<float>(logp), prob});
      rest -= prob;
      if (prob > highest) {
        highest = prob;
        likeliest = id;
      }
    }
    starts_.push_back(std::ssize(entries_));
    rests_.push_back(rest);
    likeliest_.push_back(likeliest);
  }
}

}  // namespace lossd
