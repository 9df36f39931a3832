#include "engine/plans/sweep.h"

#include <algorithm>

namespace lossd {
namespace {

bool AreConsecutive(const Task& task, const Selection& selection) {
  const auto is_gap = [&](int32_t a, int32_t b) {
    return task.positions[b] != task.positions[a] + 1;
  };
  return std::adjacent_find(selection.rows.begin(), selection.rows.end(), is_gap) ==
         selection.rows.end();
}

// A few rows without a gradient, such as clipped ones, cost less to compute with a factor of 0 than
// the gathering of all others for every slice does.
Selection WithoutGaps(const BackwardPass& pass, const Selection& selection) {
  constexpr int64_t kRowsForAGap = 64;
  const int32_t first = selection.rows.front();
  const int64_t span = selection.rows.back() - first + 1;
  if (span == selection.size() || (span - selection.size()) * kRowsForAGap > span) return selection;
  Selection whole{std::vector<int32_t>(span), std::vector<RowGrad>(span)};
  for (int64_t i = 0; i < selection.size(); ++i)
    whole.grads[selection.rows[i] - first] = selection.grads[i];
  for (int32_t i = 0; i < span; ++i) {
    whole.rows[i] = first + i;
    if (whole.grads[i].is_zero() && !pass.scorer.IsFinite(first + i)) return selection;
  }
  return AreConsecutive(pass.task, whole) ? whole : selection;
}

class Sweeper {
 public:
  // `widest` is the first rank's vocabulary. Ranks walk one grid of tiles, so the last tiles of a
  // rank with fewer columns may be empty.
  Sweeper(BackwardPass& pass, const Selection& selection, const Sweep& sweep, int64_t widest,
          SweepStart start)
      : pass_(pass),
        model_(pass.model()),
        selection_(selection),
        sweep_(sweep),
        start_(std::move(start)),
        widest_(widest),
        tiles_(pass.scorer.Recompute(selection)),
        unit_(tiles_.factors.weight.front()),
        hidden_(model_.Rows(selection.rows)) {
    tiles_.factors.hidden.clear();  // All are `unit_`, which the GEMMs apply.
    tiles_.factors.Restrict(start_.first_col, model_.weight.rows);
    if (pass.Wants(pass.task.model.hidden)) writer_.emplace(model_, tiles_.factors);
  }

  // Returns the number of tiles.
  int64_t Run() {
    const Matrix weight = pass_.gradients.Weight();
    const SmallSinks small = pass_.gradients.Small();
    const int64_t rows = selection_.size();
    const int64_t summed = writer_ ? sweep_.summed_rows : 0;
    if (weight || small || summed > 0) Walk({0, rows}, summed, weight, small);
    for (int64_t first = summed; writer_ && first < rows; first += sweep_.rows) {
      const int64_t end = std::min(rows, first + sweep_.rows);
      Walk({first, end}, end, {}, {});
    }
    return count_;
  }

 private:
  // Visits the tiles of these rows of the selection, one slice of the vocabulary after another. The
  // rows before `summed` get their hidden gradient.
  void Walk(RowRange rows, int64_t summed, const Matrix& weight, const SmallSinks& small) {
    Backend& backend = pass_.backend;
    const bool one_slice = !start_.hidden && start_.first_col + sweep_.cols >= widest_;
    std::vector<Scratch> sums(
        CeilDiv(std::max<int64_t>(summed - rows.begin, 0), sweep_.rows));  // by block
    Scratch tile(backend, model_.weight.dtype, sweep_.rows, sweep_.cols);
    Scratch weight_sums = weight && weight.dtype != DType::kF32 && rows.size() > sweep_.rows
                              ? Scratch(backend, DType::kF32, sweep_.cols, weight.cols)
                              : Scratch();

    for (int64_t col = start_.first_col; col < widest_; col += sweep_.cols) {
      const int64_t cols = std::min(sweep_.cols, model_.weight.rows - col);
      const Matrix slice = weight_sums ? weight_sums.Rows(0, cols) : weight.Rows(col, cols);
      for (int64_t row = rows.begin, block = 0; row < rows.end; row += sweep_.rows, ++block) {
        pass_.context.CheckInterrupt();
        OnAll(pass_.context.votes,
              true);  // A barrier, where the other ranks learn of an interrupt.
        const Matrix m = tile.Rows(0, std::min(sweep_.rows, rows.end - row)).Cols(0, cols);
        const Matrix x = hidden_.Block(row, m.rows);
        if (cols > 0) tiles_.fill(row, x, col, m);
        if (row < summed) {
          const bool fresh = !start_.hidden && !sums[block];
          if (fresh) sums[block] = Scratch(backend, DType::kF32, m.rows, model_.width());
          const Matrix to = start_.hidden ? start_.hidden.Rows(row, m.rows) : sums[block];
          if (cols > 0) model_.HiddenGemm(m, col, to, unit_, !fresh);
          if (one_slice) Write(row, std::exchange(sums[block], {}));
        }
        if (cols <= 0) continue;
        ++count_;
        const bool add = row > rows.begin;
        if (weight) model_.WeightGemm(m, x, false, slice, unit_, add);
        const auto [bias, adapter] = small.Cols(col, cols);
        if (bias) backend.SumRows({m, m.rows, bias, nullptr, unit_, add});
        if (adapter) backend.RunGemm({m, true, model_.ForAdapter(x), false, adapter, unit_, add});
      }
      if (weight_sums && cols > 0) CopyRows(backend, weight.Rows(col, cols), slice);
    }
    tile = weight_sums = {};
    hidden_.Release();
    if (start_.hidden) return Write(0, start_.hidden);
    if (one_slice) return;
    if (sweep_.rounds_first && !bound_) return RoundAndWrite(sums);
    for (int64_t block = 0; block < std::ssize(sums); ++block) {
      Write(rows.begin + block * sweep_.rows, std::exchange(sums[block], {}));
    }
  }

  // See Sweep::rounds_first. The blocks are the selection's first.
  void RoundAndWrite(std::vector<Scratch>& blocks) {
    const DType dtype = pass_.wanted.at(pass_.task.model.hidden).dtype;
    for (int64_t block = 0; block < std::ssize(blocks); ++block) {
      Scratch rounded(pass_.backend, dtype, blocks[block].rows, blocks[block].cols);
      writer_->Apply(block * sweep_.rows, blocks[block], rounded);
      blocks[block] = std::move(rounded);
    }
    Bind();
    for (int64_t block = 0; block < std::ssize(blocks); ++block) {
      writer_->Place(block * sweep_.rows, std::exchange(blocks[block], {}));
    }
  }

  void Write(int64_t first, const Matrix& sums) {
    Bind();
    writer_->Write(first, sums);
  }

  // Allocates the hidden gradient.
  void Bind() {
    if (std::exchange(bound_, true)) return;
    Sinks sinks = pass_.gradients.Hidden();
    sinks.accumulate = start_.other_rows_written;
    writer_->Bind(selection_, sinks);
  }

  BackwardPass& pass_;
  const BoundModel& model_;
  const Selection& selection_;
  const Sweep sweep_;
  const SweepStart start_;
  const int64_t widest_;
  Tiles tiles_;
  const float unit_;  // G = unit_ * M
  RowView hidden_;
  std::optional<HiddenWriter> writer_;  // if the hidden gradient is wanted
  bool bound_ = false;
  int64_t count_ = 0;
};

}  // namespace

Work SweepLogits(BackwardPass& pass, const Selection& selection, SweepStart start) {
  const ProfilerRange range(pass.backend, "lossd recompute");
  const bool whole = start.first_col == 0 && !start.other_rows_written;
  const Selection rows = whole ? WithoutGaps(pass, selection) : selection;
  const int64_t widest = Agreed(pass.context.votes, pass.model().weight.rows);
  Problem problem = pass.ProblemOf(rows.size());
  problem.vocab = widest - start.first_col;
  problem.gathers = !AreConsecutive(pass.task, rows);
  if (pass.gradients.has_hidden()) problem.hidden_gradient_bytes = 0;
  const Sweep sweep = Agreed(
      pass.context.votes,
      PlanSweep(problem, pass.workspace_bytes, pass.execution, static_cast<bool>(start.hidden)));
  pass.MakeRoom(sweep.working_bytes);

  const bool for_head = problem.weight_gradient || problem.small_gradients;
  const int64_t again = problem.hidden_gradient && for_head ? rows.size() - sweep.summed_rows : 0;
  const double share = 1.0 * problem.vocab / widest;
  return {.plan = v1::Execution::RECOMPUTE,
          .rows = selection.size(),
          .chunks = Sweeper(pass, rows, sweep, widest, std::move(start)).Run(),
          .workspace_bytes = sweep.working_bytes,
          .flops = share * (pass.GemmFlops(rows.size() + again) + pass.GradientFlops(rows.size()))};
}

}  // namespace lossd
