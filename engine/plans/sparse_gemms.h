// The gradients of a step that kept a Sample, and an estimate of their error.
#pragma once

#include "engine/entries.h"
#include "engine/plans/sample.h"
#include "engine/plans/sinks.h"

namespace lossd {

class SparseGemms {
 public:
  // The selection must not be empty. With `for_export`, Export may be called.
  SparseGemms(const Scorer& scorer, const Task& task, const Scores& scores, const Sample& sample,
              const Selection& selection, bool for_export);

  // Over all ranks.
  int64_t entries() const { return all_entries_; }

  // `exported` says that the weight's gradient is wanted, though it has no sink.
  void Multiply(const Sinks& sinks, bool exported);
  // Adds all ranks' entries, in place of the gradient of `weight`.
  void Export(const std::string& weight, TensorMap& gradients) const;
  // Waits. The ranks' shares of `hidden`, the sink, must have been summed.
  v1::SamplingReport Estimate(const Matrix& hidden) const;

 private:
  // Sums of squares, in units squared.
  struct Moments {
    Variances all;
    Variances twins;
    double between_twins = 0;  // of the difference of their hidden gradients
    double hidden = 0;
    double weight = 0;
    double bias = 0;
    double head_row = 0;  // the mean squared norm of a row of the weight, without the unit

    // The twins say nothing of the entries' variance, as when they are all padding.
    bool unmeasured() const { return twins.plain == 0 && all.plain != 0; }
  };

  // Entries in lines of whole rows.
  struct Weighed {
    DeviceArray<int32_t> starts;
    DeviceArray<int32_t> rows;
    DeviceArray<int32_t> columns;
    DeviceArray<int32_t> tokens;
    DeviceArray<float> values;
    Entries entries;
    Lines lines;
  };

  PickedRow Picked(int32_t row, const Sample::Line& line, const RowGrad& grad) const;
  Weighed Weigh(std::vector<PickedRow> rows, int64_t per_line, bool with_tokens,
                Variances* variances) const;
  void CompareTwins() const;

  const BoundModel& model_;
  Backend& backend_;
  const Task& task_;
  const Scores& scores_;
  const Sample& sample_;
  const Selection& selection_;
  DeviceArray<Moments> moments_;
  float unit_ = 1;  // keeps the squares within fp32's range
  Weighed weighed_;
  std::vector<int64_t> counts_;  // of entries, by rank
  int64_t all_entries_ = 0;
};

}  // namespace lossd
