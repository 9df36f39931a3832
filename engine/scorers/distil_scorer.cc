// The scorer for distillation, which needs both models' fp32 logits side by side.

#include <algorithm>

#include "engine/scorers/row_value_scorer.h"
#include "kernels/rows/across.h"

namespace lossd {
namespace {

class DistilScorer : public RowValueScorer {
 public:
  explicit DistilScorer(const ScorerInputs& in) : RowValueScorer(in) {}

  ScorerCosts costs() const override {
    const int64_t hidden = student_.row_bytes() + teacher_model().row_bytes();
    return {.score_per_row = hidden + Scratch::Bytes(DType::kF32, 1, student_.weight.rows) +
                             Scratch::Bytes(DType::kF32, 1, teacher_model().weight.rows),
            .tile_per_row = hidden,
            .tile_per_entry = 8,
            .best_rows = in_.backend.profile().blas_rows,
            .gemms = 1 + static_cast<double>(teacher_model().weight.cols) / student_.weight.cols};
  }

  Pending Score(RowRange rows, const Kept& kept, int64_t block_rows) override {
    const ProfilerRange range(in_.backend, "lossd score");
    const auto targets =
        student_.ColumnsOf(std::span(in_.task.targets).subspan(rows.begin, rows.size()));
    const DeviceArray<DistilStats> stats(in_.backend, rows.size());
    RowView student_rows = student_.Rows(rows);
    RowView teacher_rows = teacher_model().Rows(rows);
    const int64_t vocab = teacher_model().weight.rows;
    for (int64_t first = 0; first < rows.size(); first += block_rows) {
      in_.context.CheckInterrupt();
      const int64_t count = std::min(block_rows, rows.size() - first);
      const Scratch student = student_.Products(student_rows.Block(first, count), 0, vocab);
      const Scratch teacher = teacher_model().Products(teacher_rows.Block(first, count), 0, vocab);
      RunAcross(student_.communicator, in_.backend,
                DistilRows{PairOf(student, teacher, 0, targets.from(first)), stats.from(first),
                           kept.first.Rows(first, count)});
      if (const Matrix second = kept.second.Rows(first, count)) {
        const int col = kept.first.cols;
        in_.backend.Run(DistilTile{PairOf(student.Cols(col, second.cols),
                                          teacher.Cols(col, second.cols), col, targets.from(first)),
                                   col, stats.from(first), nullptr, second});
      }
    }
    return ResultsOf(rows, stats);
  }

  Tiles Recompute(const Selection& selection) override {
    std::vector<int32_t> targets(selection.size());
    for (int64_t i = 0; i < selection.size(); ++i) targets[i] = in_.task.targets[selection.rows[i]];
    const TileInputs tile = TileInputsOf(selection);
    return {tile.factors,
            [this, teacher_rows = teacher_model().Rows(selection.rows), stats = tile.stats,
             targets = student_.ColumnsOf(targets), scales = tile.scales](
                int64_t first_row, const Matrix& x, int64_t first_col, const Matrix& out) mutable {
              const Scratch student = student_.Products(x, first_col, out.cols);
              const Scratch teacher = teacher_model().Products(
                  teacher_rows.Block(first_row, x.rows), first_col, out.cols);
              in_.backend.Run(DistilTile{
                  PairOf(student, teacher, first_col, targets.from(first_row)),
                  static_cast<int>(first_col), stats.from(first_row), scales.from(first_row), out});
            }};
  }

 private:
  // Bound on first use: a Backward from the kept matrix works even if the teacher has been freed.
  const BoundModel& teacher_model() const {
    if (!teacher_) {
      teacher_.emplace(*in_.task.other, in_.task, in_.tensors, in_.backend, Unfused(), in_.context);
    }
    return *teacher_;
  }

  DistilPair PairOf(const Matrix& student, const Matrix& teacher, int64_t first_col,
                    const int32_t* targets) const {
    const Transform& transform = student_.options.transform;
    return {in_.task.distillation,
            student,
            teacher,
            student_.options.Cols(first_col, student.cols),
            teacher_model().options.Cols(first_col, teacher.cols),
            targets,
            !transform.capped() && transform.inner == 1 &&
                in_.task.model.vocab == in_.task.other->vocab};
  }

  mutable std::optional<BoundModel> teacher_;
};

}  // namespace

std::unique_ptr<Scorer> MakeDistilScorer(const ScorerInputs& inputs) {
  if (inputs.task.other->weight.empty()) return MakeSoftLabelScorer(inputs);
  return std::make_unique<DistilScorer>(inputs);
}

}  // namespace lossd
