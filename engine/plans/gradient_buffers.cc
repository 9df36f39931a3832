#include "engine/plans/gradient_buffers.h"

#include <algorithm>
#include <utility>

namespace lossd {

GradientBuffers::GradientBuffers(const Task& task, const BoundModel& model, const TensorMap& wanted,
                                 const EngineContext& context)
    : task_(task), model_(model), wanted_(wanted), context_(context) {}

Matrix GradientBuffers::Output(const std::string& input) {
  if (!wanted_.contains(input)) return {};
  const auto [entry, added] = result_.tensors.emplace(input, wanted_.at(input));
  Tensor& gradient = entry->second;
  if (added && context_.place && !gradient.slice) context_.place(input, gradient);
  const std::optional<Tensor> offered =
      input == task_.model.weight ? std::exchange(offered_weight_, std::nullopt) : std::nullopt;
  if (added && gradient.data == nullptr) {
    gradient = offered ? *offered : Allocated(model_.backend, gradient);
  }
  return MatrixOf(gradient);
}

bool AddsHiddenRows(const Task& task, const BoundModel& model) {
  const std::vector<int32_t>& at = task.positions;
  return model.communicator != nullptr || std::adjacent_find(at.begin(), at.end()) != at.end();
}

Sinks GradientBuffers::Hidden() {
  const Matrix out = Output(task_.model.hidden);
  if (!out) return {};
  if (AddsHiddenRows(task_, model_)) {
    if (!hidden_sums_) {
      hidden_sums_ = Scratch(model_.backend, DType::kF32, task_.rows(), out.cols);
      over_ranks_.emplace(model_.communicator, model_.backend, hidden_sums_);
    }
    Sinks sinks{.hidden = hidden_sums_};
    if (*over_ranks_) sinks.on_final = [this](int64_t rows) { over_ranks_->Start(rows); };
    return sinks;
  }
  Sinks sinks{.hidden = out, .hidden_rows = &model_.source_rows};
  if (context_.streamed) {
    sinks.on_final = [this, each = out.cols * SizeOf(out.dtype)](int64_t rows) {
      result_.milestones.push_back({task_.model.hidden, rows * each, model_.backend.Record()});
    };
  }
  return sinks;
}

Matrix GradientBuffers::Weight() { return Output(task_.model.weight); }

SmallSinks GradientBuffers::Small() {
  if (Output(task_.model.bias) && !bias_sums_) {
    bias_sums_ = Scratch(model_.backend, DType::kF32, 1, model_.weight.rows);
  }
  if (const Matrix adapter = Output(task_.model.adapter); adapter && !adapter_sums_) {
    adapter_sums_ = Scratch(model_.backend, DType::kF32, model_.weight.rows, adapter.cols);
  }
  return {bias_sums_, adapter_sums_};
}

Sinks GradientBuffers::Open() {
  Sinks sinks = Hidden();
  sinks.weight = Weight();
  sinks.small = Small();
  return sinks;
}

void GradientBuffers::TakeSums(Scratch hidden, const Matrix& weight, Scratch bias, Scratch adapter,
                               Tensor scale) {
  if (weight) CopyRows(model_.backend, Weight(), weight, static_cast<const float*>(scale.data));
  hidden_sums_ = std::move(hidden);
  bias_sums_ = std::move(bias);
  adapter_sums_ = std::move(adapter);
  scale_ = std::move(scale);
}

void GradientBuffers::JoinRanks() {
  if (over_ranks_) over_ranks_->Finish();
}

void GradientBuffers::Discard() {
  JoinRanks();
  over_ranks_.reset();
  hidden_sums_ = {};
  result_.milestones.clear();
}

EngineGradients GradientBuffers::Finish() {
  JoinRanks();
  const auto* scale = static_cast<const float*>(scale_.data);
  if (hidden_sums_)
    ScatterRows(model_.backend, hidden_sums_, model_.source_rows, scale,
                Output(task_.model.hidden));
  if (bias_sums_) {
    const Matrix bias = Output(task_.model.bias);
    if (model_.communicator != nullptr) bias_sums_ = WholeRow(model_, bias_sums_, bias.cols);
    CopyRows(model_.backend, bias, bias_sums_, scale);
  }
  if (adapter_sums_) {
    const Matrix adapter = Output(task_.model.adapter);
    if (model_.communicator != nullptr)
      adapter_sums_ = AllTokens(model_, adapter_sums_, adapter.rows);
    CopyRows(model_.backend, adapter, adapter_sums_, scale);
  }
  return std::move(result_);
}

}  // namespace lossd
