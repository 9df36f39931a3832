// The plan for a head without gradients, as under LoRA.
//
// A row's hidden gradient is then a number times (its kept row * weight), plus the target's term.
// Only the number depends on the upstream gradient. So Forward multiplies each chunk by the weight
// as soon as it has been scored, and keeps H numbers a row in place of V. Rows whose results do not
// fit are recomputed.

#include <algorithm>

#include "engine/planner/choose.h"
#include "engine/plans/kept_gemms.h"
#include "engine/plans/sweep.h"

namespace lossd {
namespace {

Selection PartOf(const Selection& selection, int64_t begin, int64_t end) {
  return {{selection.rows.begin() + begin, selection.rows.begin() + end},
          {selection.grads.begin() + begin, selection.grads.begin() + end}};
}

class FrozenHeadPlan : public Plan {
 public:
  explicit FrozenHeadPlan(const Tiling& tiling) : tiling_(tiling) {}

  Work Forward(ForwardPass& pass) override {
    const BoundModel& model = pass.model();
    Pending scores;
    Scratch room;
    for (int64_t begin = 0; begin < tiling_.held_rows; begin += sums_.back().rows) {
      const int64_t most =
          begin < tiling_.long_rows ? tiling_.chunk_rows : tiling_.short_chunk_rows;
      if (room.rows != most) {
        room = {};  // before the next is taken, so that there are never two
        room = Scratch(pass.backend, model.weight.dtype, most, model.weight.rows);
      }
      const Matrix kept = room.Rows(0, std::min(most, tiling_.held_rows - begin));
      scores.Append(pass.scorer.Score({begin, begin + kept.rows}, kept, tiling_.score_rows));
      MultiplyByWeight(model, kept,
                       sums_.emplace_back(pass.backend, DType::kF32, kept.rows, model.width()));
    }
    room = {};
    if (tiling_.held_rows < pass.rows()) {
      scores.Append(pass.scorer.Score({tiling_.held_rows, pass.rows()}, {}, tiling_.score_rows));
    }
    pass.EnqueueOutputs(std::move(scores));
    return {.plan = v1::Execution::FROZEN_HEAD,
            .rows = pass.rows(),
            .chunks = std::ssize(sums_),
            .workspace_bytes = tiling_.working_bytes,
            .flops = pass.ScoringFlops() + pass.GemmFlops(tiling_.held_rows),
            .held_bytes = tiling_.held_bytes};
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    pass.MakeRoom(tiling_.held_bytes);
    const Selection& selection = pass.Selected();
    const auto before = [&](int64_t row) {
      return std::ranges::lower_bound(selection.rows, row) - selection.rows.begin();
    };
    const Selection held = PartOf(selection, 0, before(tiling_.held_rows));
    const std::optional<Factors> factors = pass.scorer.HiddenFactors(held);
    if (!factors) return std::nullopt;  // The entropy has a gradient.

    Sinks sinks = pass.gradients.Hidden();
    const bool sweeps = held.size() < selection.size();
    if (sweeps) sinks.on_final = nullptr;  // The rows between those written here are not final yet.
    HiddenWriter writer(pass.model(), *factors);
    writer.Bind(held, sinks);
    std::vector<int32_t> in_chunk(held.size());
    for (int64_t chunk = 0, begin = 0, i = 0; i < held.size(); ++i) {
      while (held.rows[i] >= begin + sums_[chunk].rows) begin += sums_[chunk++].rows;
      in_chunk[i] = held.rows[i] - begin;
    }
    const DeviceArray sources(pass.backend, in_chunk);
    for (int64_t begin = 0; const Scratch& sums : sums_) {
      const int64_t first = before(begin);
      writer.Write(first, before(begin += sums.rows) - first, sums, sources.from(first));
    }
    sums_.clear();

    Work work{v1::Execution::FROZEN_HEAD, selection.size(), 1, tiling_.held_bytes};
    if (!sweeps) return work;
    const Work swept = SweepLogits(pass, PartOf(selection, held.size(), selection.size()),
                                   {.other_rows_written = true});
    work.chunks += swept.chunks;
    work.workspace_bytes = std::max(work.workspace_bytes, swept.workspace_bytes);
    work.flops = swept.flops;
    return work;
  }

 private:
  const Tiling tiling_;
  std::vector<Scratch>
      sums_;  // for each chunk, [its rows, H] fp32: its kept matrix times the weight
};

}  // namespace

std::unique_ptr<Plan> MakeFrozenHeadPlan(const Tiling& tiling) {
  return std::make_unique<FrozenHeadPlan>(tiling);
}

}  // namespace lossd
