// The scorer for distillation from given probabilities, which the kernels read where they lie.

#include <algorithm>
#include <numeric>

#include "engine/lookup.h"
#include "engine/scorers/row_value_scorer.h"
#include "kernels/rows/across.h"
#include "kernels/rows/soft_labels.h"

namespace lossd {
namespace {

class SoftLabelScorer : public RowValueScorer {
 public:
  explicit SoftLabelScorer(const ScorerInputs& in) : RowValueScorer(in) {}

  ScorerCosts costs() const override {
    const int64_t hidden = student_.row_bytes();
    return {.score_per_row = hidden + Scratch::Bytes(DType::kF32, 1, student_.weight.rows),
            .tile_per_row = hidden,
            .tile_per_entry = 4,
            .best_rows = in_.backend.profile().blas_rows,
            .gemms = 1};
  }

  Pending Score(RowRange rows, const Kept& kept, int64_t block_rows) override {
    const ProfilerRange range(in_.backend, "lossd score");
    std::vector<int32_t> task_rows(rows.size());
    std::iota(task_rows.begin(), task_rows.end(), rows.begin);
    const std::vector<int32_t> sources = LabelRows(task_rows);
    const DeviceArray label_rows(in_.backend, sources);
    const DeviceArray<DistilStats> stats(in_.backend, rows.size());
    RowView student_rows = student_.Rows(rows);
    for (int64_t first = 0; first < rows.size(); first += block_rows) {
      in_.context.CheckInterrupt();
      const int64_t count = std::min(block_rows, rows.size() - first);
      const Scratch student =
          student_.Products(student_rows.Block(first, count), 0, student_.weight.rows);
      AwaitLabels(sources[first + count - 1] + 1);
      RunAcross(
          student_.communicator, in_.backend,
          SoftLabelRows{PairOf(student, 0, label_rows.from(first)), in_.task.distillation.floor,
                        stats.from(first), kept.first.Rows(first, count)});
      if (const Matrix second = kept.second.Rows(first, count)) {
        const int64_t col = kept.first.cols;
        in_.backend.Run(
            SoftLabelTile{PairOf(student.Cols(col, second.cols), col, label_rows.from(first)),
                          stats.from(first), nullptr, second});
      }
    }
    return ResultsOf(rows, stats);
  }

  Tiles Recompute(const Selection& selection) override {
    const TileInputs tile = TileInputsOf(selection);
    return {tile.factors,
            [this, stats = tile.stats, scales = tile.scales,
             label_rows = DeviceArray(in_.backend, LabelRows(selection.rows))](
                int64_t first_row, const Matrix& x, int64_t first_col, const Matrix& out) {
              const Scratch student = student_.Products(x, first_col, out.cols);
              in_.backend.Run(SoftLabelTile{PairOf(student, first_col, label_rows.from(first_row)),
                                            stats.from(first_row), scales.from(first_row), out});
            }};
  }

 private:
  // Looked up on use: a Backward from the kept matrix works even if they have been freed.
  const Tensor& labels() const {
    return OnBackend(in_.tensors, in_.task.other->hidden, in_.backend);
  }

  // Packed labels have one row for each of the task's, whose positions ascend.
  std::vector<int32_t> LabelRows(std::vector<int32_t> rows) const {
    if (labels().packed_rows) return rows;
    for (int32_t& row : rows) row = in_.task.positions[row];
    return rows;
  }

  void AwaitLabels(int64_t rows) const {
    if (!in_.context.await) return;
    in_.context.await(in_.task.other->hidden, rows * labels().cols() * SizeOf(labels().dtype));
  }

  // `first_col` counts within this rank's slice of the vocabulary. The labels cover all of it.
  SoftLabelPair PairOf(const Matrix& student, int64_t first_col, const int32_t* label_rows) const {
    return {student, student_.options.Cols(first_col, student.cols),
            MatrixOf(labels()).Cols(student_.options.first_token + first_col, student.cols),
            label_rows};
  }
};

}  // namespace

std::unique_ptr<Scorer> MakeSoftLabelScorer(const ScorerInputs& inputs) {
  return std::make_unique<SoftLabelScorer>(inputs);
}

}  // namespace lossd
