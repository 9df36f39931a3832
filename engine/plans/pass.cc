#include "engine/plans/pass.h"

#include <algorithm>
#include <utility>

#include "engine/scorers/logit_sums.h"

namespace lossd {
namespace {

int64_t LargestGroup(const Task& task) {
  int64_t largest = 1;
  int64_t begin = 0;
  for (const int64_t end : task.group_ends)
    largest = std::max(largest, end - std::exchange(begin, end));
  return largest;
}

// Straight from the statistics, so that the device need not wait for the host.
Tensor LogpByPosition(const Task& task, const Scorer& scorer) {
  Backend& backend = scorer.model().backend;
  Tensor logp = Allocated(backend, {DType::kF32, task.shape});
  const int64_t positions = Elements(task.shape);
  const bool masked = task.rows() < positions;
  if (masked) backend.Zero(logp.data, logp.bytes());
  const auto places = masked ? DeviceArray(backend, task.positions) : DeviceArray<int32_t>();
  backend.Run(CombineRows{task.rows(),
                          {logp.data, DType::kF32, positions, 1, 1},
                          places.data(),
                          {LogpColumn(scorer.latest_stats(), task.rows())}});
  return logp;
}

}  // namespace

Problem Pass::ProblemOf(int64_t rows) const {
  const CastMatrix& weight = model().weight;
  int64_t gradient_bytes = 0;
  for (const auto& [name, gradient] : wanted) gradient_bytes += gradient.held_bytes();
  const auto layout = [&](const std::string& input) {
    return Wants(input) ? wanted.at(input) : Tensor{DType::kF32, {0}};
  };
  const Tensor of_hidden = layout(task.model.hidden);
  const Tensor of_weight = layout(task.model.weight);
  const bool bets = !task.averaged_output.empty() &&
                    (workspace.MayBet() || execution.plan() == v1::Execution::ROW_CHUNKS);
  return {.rows = rows,
          .width = model().width(),
          .vocab = weight.rows,
          .element_bytes = SizeOf(weight.dtype),
          .costs = scorer.costs(),
          .device = backend.profile(),
          .hidden_gradient = Wants(task.model.hidden),
          .weight_gradient = Wants(task.model.weight),
          .small_gradients = Wants(task.model.bias) || Wants(task.model.adapter),
          .gradient_bytes = gradient_bytes - reserve.borrowed,
          .hidden_gradient_bytes = AddsHiddenRows(task, model()) ? 0 : of_hidden.held_bytes(),
          .weight_gradient_bytes = of_weight.held_bytes(),
          .hidden_element_bytes = SizeOf(of_hidden.dtype),
          .weight_element_bytes = SizeOf(of_weight.dtype),
          .adapter_cols = model().options.adapter.cols,
          .reserved_bytes = reserve.counted,
          .cast_rows = weight.sliced() ? weight.slice_rows() : 0,
          .reduced = task.reduced() || bets,
          .largest_group = LargestGroup(task),
          .served = context.served,
          .streamed = context.streamed,
          .sharded = context.communicator != nullptr};
}

double Pass::GemmFlops(int64_t rows) const {
  return 2.0 * rows * task.model.vocab * model().weight.cols;
}

double Pass::GradientFlops(int64_t rows) const {
  return (int{Wants(task.model.hidden)} + int{Wants(task.model.weight)}) * GemmFlops(rows);
}

double ForwardPass::ScoringFlops() const {
  if (!scorer.costs().scores_densely) return 0;
  const bool has_head = task.other && !task.other->weight.empty();
  const int64_t other = has_head ? Elements(inputs.at(task.other->weight).shape) : 0;
  return GemmFlops(rows()) + 2.0 * rows() * other;
}

void ForwardPass::EnqueueOutputs(Pending pending, const Overlap& overlap, bool work_ahead) {
  if (!task.logp_output.empty() && wanted.empty() && rows() > 0 && !context.served) {
    result_.outputs[task.logp_output] = LogpByPosition(task, scorer);
    return;
  }
  if (task.logit_sums) EnqueueLogitSums(task, inputs, model(), *formula.scores(), pending);
  result_ = formula.EnqueueOutputs(pending, backend, overlap);
  if (!work_ahead || !execution.work_ahead()) result_.ready = nullptr;
}

BackwardPass::BackwardPass(const Pass& pass, const TensorMap& given)
    : Pass(pass), upstream(given), gradients(task, model(), wanted, context) {}

const Selection& BackwardPass::Selected(const Overlap& overlap) {
  if (!selection_) {
    std::vector<RowGrad> grads = formula.RowGrads(upstream, backend, overlap);
    scorer.AddUpstream(upstream, grads);
    selection_ = Select({0, rows()}, grads, context.votes);
  }
  return *selection_;
}

Selection Select(RowRange range, std::span<const RowGrad> grads, Votes* votes) {
  Selection selection;
  selection.rows.reserve(range.size());
  selection.grads.reserve(range.size());
  for (int64_t row = range.begin; row < range.end; ++row) {
    if (grads[row].is_zero()) continue;
    selection.rows.push_back(row);
    selection.grads.push_back(grads[row]);
  }
  if (votes != nullptr) {
    votes->RequireSame(OpenBackend({})->Hash(selection.rows.data(), 4 * selection.size(), 0).low);
  }
  return selection;
}

}  // namespace lossd
