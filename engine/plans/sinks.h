// Where a plan writes gradients.
#pragma once

#include "engine/scorers/scorer.h"

namespace lossd {

// Any may be absent.
struct Sinks {
  Matrix hidden;  // rows without a gradient get zeros, unless `accumulate`
  const std::vector<int32_t>* hidden_rows{};  // by task row; null: the task row itself
  Matrix weight = {};
  Matrix bias = {};         // [1, V] fp32
  bool accumulate = false;  // an earlier chunk has written all three, in fp32
  // Told, in stream order, how many of the first rows of `hidden` are final.
  std::function<void(int64_t)> on_final = nullptr;

  std::vector<int32_t> HiddenRowsOf(const Selection& selection) const;
};

void Clear(Backend& backend, const Sinks& sinks);

// Turns fp32 rows of M times the weight into rows of the hidden gradient. See Factors.
class HiddenWriter {
 public:
  HiddenWriter(const BoundModel& model, const Selection& selection, const Factors& factors,
               const Sinks& sinks);

  // `sums` holds the selection's rows from `first` on. All before them have been written.
  void Write(int64_t first, const Matrix& sums) const;

 private:
  const BoundModel& model_;
  Matrix out_;
  std::function<void(int64_t)> on_final_;
  std::vector<int32_t> lowest_;  // [i]: the lowest row that the selection's rows from i on go to
  DeviceArray<int32_t> rows_;
  DeviceArray<float> scales_;
  DeviceArray<int32_t> targets_;
  DeviceArray<float> residuals_;
};

}  // namespace lossd
