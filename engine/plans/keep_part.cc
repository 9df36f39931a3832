// The plan that keeps as many columns as fit, and recomputes the others.
//
// Much of what it keeps lies in the room of the gradients, which are allocated only once it has
// been used up. FitKeepPart in the planner lists the stages.

#include <algorithm>

#include "engine/planner/choose.h"
#include "engine/plans/kept_gemms.h"
#include "engine/plans/sweep.h"

namespace lossd {
namespace {

class KeepPartPlan : public Plan {
 public:
  explicit KeepPartPlan(const Tiling& tiling) : tiling_(tiling) {}

  Work Forward(ForwardPass& pass) override {
    const int64_t rows = pass.rows();
    const CastMatrix& weight = pass.model().weight;
    // A rank may have a column fewer than the one that the tiling was made for.
    const auto take = [&](int64_t first, int64_t cols) {
      cols = std::min(cols, weight.rows - first);
      return cols > 0 ? Scratch(pass.backend, weight.dtype, rows, cols) : Scratch();
    };
    first_ = take(0, tiling_.first_cols);
    second_ = take(tiling_.first_cols, tiling_.second_cols);
    Pending scores = pass.scorer.Score({0, rows}, kept(), tiling_.score_rows);
    if (pass.Wants(pass.task.model.hidden))
      sums_ = Scratch(pass.backend, DType::kF32, rows, pass.model().width());
    pass.EnqueueOutputs(std::move(scores), EarlyGemm(pass, {0, tiling_.early_split}));
    return {.plan = v1::Execution::KEEP_PART,
            .rows = rows,
            .chunks = CeilDiv(rows, tiling_.score_rows),
            .workspace_bytes = tiling_.working_bytes,
            .flops = pass.ScoringFlops(),
            .held_bytes = tiling_.held_bytes,
            .borrowed_bytes = pass.ProblemOf(rows).gradient_bytes};
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    pass.MakeRoom(tiling_.working_bytes);
    const int64_t rows =
        pass.Selected(EarlyGemm(pass, {tiling_.early_split, tiling_.early_rows})).size();
    if (rows == 0) return std::nullopt;
    const int64_t end_col = tiling_.first_cols + tiling_.second_cols;
    const double share = 1.0 * kept().cols() / pass.model().weight.rows;
    Work work{.plan = v1::Execution::KEEP_PART,
              .rows = rows,
              .chunks = 1,
              .workspace_bytes = tiling_.working_bytes};

    Selection selection;
    {
      const ProfilerRange range(pass.backend, "lossd gradient GEMMs");
      KeptGemms gemms(pass.scorer, pass.Selected(), {0, pass.rows()}, kept(),
                      sums_.Rows(0, tiling_.early_rows), tiling_.redo_rows);
      SumHidden(pass, gemms);
      WriteHead(pass, gemms);
      selection = gemms.selection();
      work.flops = share * (pass.GradientFlops(rows) + pass.GemmFlops(gemms.redone_rows()));
    }
    if (OnAll(pass.context.votes, end_col >= pass.model().weight.rows)) {
      HiddenWriter writer(pass.model(), {});
      writer.Bind(selection, pass.gradients.Hidden());
      if (sums_) writer.Place(0, sums_);
      return work;
    }
    const Work swept = SweepLogits(pass, selection, {end_col, std::move(sums_)});
    work.chunks += swept.chunks;
    work.workspace_bytes = std::max(work.workspace_bytes, swept.workspace_bytes);
    work.flops += swept.flops;
    return work;
  }

 private:
  Kept kept() const { return first_ ? Kept(first_, second_) : Kept(second_); }

  // See Tiling::early_rows.
  Overlap EarlyGemm(const Pass& pass, RowRange rows) const {
    if (rows.size() == 0) return nullptr;
    return [this, &pass, rows] {
      MultiplyByWeight(pass.model(), kept().Rows(rows.begin, rows.size()),
                       sums_.Rows(rows.begin, rows.size()));
    };
  }

  // Leaves in `sums_` the selection's hidden gradient from the kept columns.
  void SumHidden(const BackwardPass& pass, KeptGemms& gemms) {
    const bool wanted = static_cast<bool>(sums_);
    const int64_t rows = gemms.selection().size();
    if (gemms.redone_rows() > 0) {  // Recomputing them needs the room of the sums.
      sums_ = {};
      gemms.factors();
      if (wanted) sums_ = Scratch(pass.backend, DType::kF32, rows, pass.model().width());
    }
    if (!wanted) return;
    static_cast<Matrix&>(sums_) = sums_.Rows(gemms.begin(), rows);
    const int64_t done = gemms.early_rows();
    if (done < rows) gemms.HiddenSums(done, sums_.Rows(done, rows - done));
    HiddenWriter(pass.model(), gemms.factors()).Apply(0, sums_, sums_);
  }

  // Writes the kept columns' rows of the head's gradients, and frees both parts.
  void WriteHead(BackwardPass& pass, KeptGemms& gemms) {
    const SmallSinks small = pass.gradients.Small();
    const int64_t split = first_.cols;
    if (first_) {
      const Tensor& layout = pass.wanted.at(pass.task.model.weight);
      const Scratch slice(pass.backend, layout.dtype, split, layout.cols());
      gemms.HeadGradients(0, slice, small.Cols(0, split), false);
      first_ = {};
      CopyRows(pass.backend, pass.gradients.Weight().Rows(0, split), slice);
    }
    if (second_)
      gemms.HeadGradients(split, pass.gradients.Weight().Rows(split, second_.cols),
                          small.Cols(split, second_.cols), false);
    second_ = {};
  }

  const Tiling tiling_;
  Scratch first_;   // [rows, first_cols], in the room of the weight gradient
  Scratch second_;  // [rows, second_cols]
  Scratch sums_;    // [rows, H] fp32, if the hidden gradient is wanted
};

}  // namespace

std::unique_ptr<Plan> MakeKeepPartPlan(const Tiling& tiling) {
  return std::make_unique<KeepPartPlan>(tiling);
}

}  // namespace lossd
