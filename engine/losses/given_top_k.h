// Another model's likeliest tokens at each position, with the log-probabilities that it gave them.
#pragma once

#include "engine/losses/inputs.h"

namespace lossd {

class GivenTopK {
 public:
  struct Entry {
    int32_t slot;  // among the row's K ids
    float logp;
    double prob;
  };

  GivenTopK() = default;
  // Reads two inputs that are shaped like the positions plus [K], for the task's rows, and has the
  // engine score the ids: see ReadScoreIds.
  GivenTopK(Task& task, Inputs& inputs, const std::string& ids, const std::string& logps);

  // Without padding. An id that repeats counts once, where it first stands.
  std::span<const Entry> EntriesOf(int64_t row) const {
    return {entries_.data() + starts_[row], entries_.data() + starts_[row + 1]};
  }

  // The trained model's log-probabilities of the row's ids, by slot.
  std::span<const float> OwnLogp(int64_t row, const Scores& scores) const {
    return std::span(scores.score_logp).subspan(row * width_, width_);
  }

  // 1 less the entries' probabilities, which rounding may have left below 0.
  double RestOf(int64_t row) const { return rests_[row]; }

  // The id with the highest given probability, or 0 if the row has only padding.
  int32_t LikeliestOf(int64_t row) const { return likeliest_[row]; }

 private:
  int64_t width_ = 0;
  std::vector<Entry> entries_;
  std::vector<int64_t> starts_ = {0};  // [rows + 1], into entries_
  std::vector<double> rests_;
  std::vector<int32_t> likeliest_;
};

}  // namespace lossd
