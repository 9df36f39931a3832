// The plan that does all three GEMMs in Forward, a chunk of rows at a time. It serves a loss that
// is one number, whose gradients Backward then only has to scale. For Task::averaged_output it bets
// that the trainer will make it one number.

#include <algorithm>

#include "engine/losses/bad_step.h"
#include "engine/planner/choose.h"
#include "engine/plans/kept_gemms.h"

namespace lossd {
namespace {

// The most whole groups from `begin` on that fit in `most` rows.
RowRange NextChunk(const Task& task, int64_t begin, int64_t most) {
  const std::vector<int64_t>& ends = task.group_ends;
  if (ends.empty()) return {begin, std::min(task.rows(), begin + most)};
  return {begin, *(std::upper_bound(ends.begin(), ends.end(), begin + most) - 1)};
}

class RowChunkPlan : public Plan {
 public:
  explicit RowChunkPlan(const Tiling& tiling) : tiling_(tiling) {}

  Work Forward(ForwardPass& pass) override {
    const Model& names = pass.task.model;
    const CastMatrix& weight = pass.model().weight;
    const auto take = [&](const std::string& input, int64_t rows, int64_t cols) {
      return pass.Wants(input) ? Scratch(pass.backend, DType::kF32, rows, cols) : Scratch();
    };
    hidden_ = take(names.hidden, pass.rows(), pass.model().width());
    weight_ = take(names.weight, weight.rows, weight.cols);
    bias_ = take(names.bias, 1, weight.rows);
    adapter_ = take(names.adapter, weight.rows, pass.model().options.adapter.cols);
    const int64_t chunks = SumChunks(pass);
    InspectRows(pass.formula.loss(), *pass.formula.scores());
    pass.EnqueueOutputs({});
    return {.plan = v1::Execution::ROW_CHUNKS,
            .rows = pass.rows(),
            .chunks = chunks,
            .workspace_bytes = tiling_.working_bytes,
            .flops = pass.ScoringFlops() + pass.GradientFlops(pass.rows()),
            .held_bytes = tiling_.held_bytes};
  }

  std::optional<Work> Backward(BackwardPass& pass) override {
    pass.MakeRoom(tiling_.working_bytes);
    const std::optional<Tensor> scale = CommonUpstream(pass);
    if (!scale) {
      pass.workspace.NoteLostBet();
      return std::nullopt;
    }
    pass.gradients.TakeSums(std::move(hidden_), weight_, std::move(bias_), std::move(adapter_),
                            OnDevice(pass.backend, *scale));
    return Work{v1::Execution::ROW_CHUNKS, summed_rows_, 1, tiling_.held_bytes};
  }

 private:
  static std::string OutputOf(const Task& task) {
    return task.reduced() ? "loss" : task.averaged_output;
  }

  // The upstream gradient as an fp32 scalar, if all rows have the same.
  static std::optional<Tensor> CommonUpstream(const BackwardPass& pass) {
    const auto found = pass.upstream.find(OutputOf(pass.task));
    if (found == pass.upstream.end()) return Scalar(0);
    const Tensor& upstream = found->second;
    // The usual case is used where it lies, so that the host need not wait for the device.
    if (pass.task.reduced() && upstream.dtype == DType::kF32) return upstream;
    const std::vector<double> values = Convert<double>(OnHost(pass.backend, upstream));
    if (pass.task.reduced()) return Scalar(values[0]);
    const double first = values[pass.task.positions.front()];
    const auto same = [&](int32_t position) { return values[position] == first; };
    if (!std::ranges::all_of(pass.task.positions, same)) return std::nullopt;
    return Scalar(first);
  }

  // Returns the number of chunks.
  int64_t SumChunks(ForwardPass& pass) {
    const BoundModel& model = pass.model();
    Sinks sinks{hidden_, nullptr, weight_, {bias_, adapter_}};
    RankSum over_ranks(model.communicator, pass.backend, hidden_);
    const Scratch room(pass.backend, model.weight.dtype, tiling_.chunk_rows, model.weight.rows);
    std::vector<RowGrad> grads(pass.rows());
    int64_t chunks = 0;
    for (int64_t begin = 0; begin < pass.rows(); ++chunks) {
      const RowRange chunk = NextChunk(pass.task, begin, tiling_.chunk_rows);
      const Matrix kept = room.Rows(0, chunk.size());
      begin = chunk.end;
      const Pending scores = pass.scorer.Score(chunk, kept, tiling_.score_rows);
      Scratch early;  // See Tiling::early_rows.
      if (tiling_.early_rows > 0 && chunk.size() > 0) {
        early = Scratch(pass.backend, DType::kF32, std::min(tiling_.early_rows, chunk.size()),
                        model.width());
        scores.Wait(*pass.formula.Fork(
            pass.backend, [&] { MultiplyByWeight(model, kept.Rows(0, early.rows), early); }));
      } else {
        scores.Wait(pass.backend);
      }
      pass.formula.loss().Differentiate(OutputOf(pass.task), chunk, *pass.formula.scores(), grads);
      Selection selection = Select(chunk, grads, pass.context.votes);
      if (over_ranks) {
        sinks.on_final = [&](int64_t rows) { over_ranks.Start(std::min(rows, chunk.end)); };
      }
      if (selection.size() == 0) continue;
      summed_rows_ += selection.size();
      MultiplyKept(pass.scorer, std::move(selection), chunk, kept, tiling_.gemm_rows,
                   tiling_.redo_rows, sinks, std::move(early));
      sinks.accumulate = true;
    }
    if (summed_rows_ == 0) Clear(pass.backend, sinks);
    over_ranks.Finish();
    return chunks;
  }

  const Tiling tiling_;
  // The gradients for an upstream gradient of 1, in fp32. Each is absent unless it is wanted.
  Scratch hidden_;  // [rows, H]
  Scratch weight_;
  Scratch bias_;
  Scratch adapter_;
  int64_t summed_rows_ = 0;  // that have a gradient
};

}  // namespace

std::unique_ptr<Plan> MakeRowChunkPlan(const Tiling& tiling) {
  return std::make_unique<RowChunkPlan>(tiling);
}

}  // namespace lossd
