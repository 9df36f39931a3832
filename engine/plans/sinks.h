// Where a plan writes gradients.
#pragma once

#include "engine/scorers/scorer.h"

namespace lossd {

// The head's gradients beside the weight's. They are small, and so are summed in fp32. Either may
// be absent.
struct SmallSinks {
  Matrix bias = {};     // [1, V]
  Matrix adapter = {};  // [V, r]

  explicit operator bool() const { return bias || adapter; }
  // For these columns of the logits.
  SmallSinks Cols(int64_t first, int64_t count) const {
    return {bias.Cols(first, count), adapter.Rows(first, count)};
  }
};

// Any may be absent.
struct Sinks {
  Matrix hidden;  // rows without a gradient get zeros, unless `accumulate`
  const std::vector<int32_t>* hidden_rows{};  // by task row; null: the task row itself
  Matrix weight = {};
  SmallSinks small = {};
  bool accumulate = false;  // an earlier chunk has written all of these, in fp32
  // Told, in stream order, how many of the first rows of `hidden` are final.
  std::function<void(int64_t)> on_final = nullptr;

  std::vector<int32_t> HiddenRowsOf(const Selection& selection) const;
};

void Clear(Backend& backend, const Sinks& sinks);

// Turns fp32 rows of M times the weight into the hidden gradient of a selection's rows. See
// Factors.
class HiddenWriter {
 public:
  HiddenWriter(const BoundModel& model, const Factors& factors);

  // `out` gets the rows from `first` on, as many as `sums` has. It may be `sums` itself.
  void Apply(int64_t first, const Matrix& sums, const Matrix& out) const;

  // Says where Write puts them, and clears the rows that have no gradient.
  void Bind(const Selection& selection, const Sinks& sinks);
  // `sums` holds the selection's rows from `first` on. All before them have been written.
  void Write(int64_t first, const Matrix& sums) const;
  // Likewise for `count` rows, which are the rows `sources` of `sums`.
  void Write(int64_t first, int64_t count, const Matrix& sums, const int32_t* sources) const;
  // Likewise for rows that Apply has finished.
  void Place(int64_t first, const Matrix& rows) const;

 private:
  void Combine(int64_t first, int64_t count, Term sums, const Matrix& out,
               const int32_t* rows) const;

  const BoundModel& model_;
  DeviceArray<float> scales_;
  DeviceArray<int32_t> targets_;
  DeviceArray<float> residuals_;

  Matrix out_;
  DeviceArray<int32_t> rows_;
  std::function<void(int64_t)> on_final_;
  std::vector<int32_t> lowest_;  // [i]: the lowest row that the selection's rows from i on go to
};

}  // namespace lossd
