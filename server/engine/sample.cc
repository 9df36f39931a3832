#include "server/engine/sample.h"

#include <algorithm>

#include "kernels/sparse/kernels.h"

namespace lossd {
namespace {

using v1::SamplingReport;

// Once the first chunk is past, the other way is to recompute, so flatter rows are put up with.
constexpr double kLaterAllowance = 2;

bool OnAll(Ranks* ranks, bool condition) {
  return ranks != nullptr ? ranks->All(condition) : condition;
}

}  // namespace

std::optional<SamplingReport::Obstacle> ObstacleTo(const Task& task,
                                                   const v1::Execution& execution) {
  if (task.kind != Task::Kind::kSoftmax) return SamplingReport::LOSS;
  if (task.smooths) return SamplingReport::LABEL_SMOOTHING;
  if (execution.plan() != v1::Execution::AUTO && execution.plan() != v1::Execution::SAMPLED) {
    return SamplingReport::FORCED_PLAN;
  }
  return std::nullopt;
}

double BreakEven(const BoundModel& model) {
  const bool tensor_cores = model.backend.Truncates(model.weight.dtype);
  return model.weight.rows / (tensor_cores ? 128.0 : 16.0);
}

Sampler::Sampler(Scorer& scorer, int64_t rows, const v1::Sampling& sampling, const SamplePlan& plan,
                 std::unique_ptr<Backend> side)
    : scorer_(scorer),
      backend_(scorer.model().backend),
      side_(std::move(side)),
      rows_(rows),
      plan_(plan),
      key_(Stir(Stir(Stir(0, sampling.seed()), sampling.call()),
                scorer.model().options.first_token)),
      kept_(backend_, scorer.model().weight.dtype, plan.chunk_rows, scorer.model().weight.rows),
      picks_(backend_, plan.drawn_rows() * plan.slots),
      tallies_(backend_, plan.drawn_rows()),
      sample_(std::make_shared<Sample>(Sample{static_cast<float>(sampling.threshold())})) {}

bool Sampler::Probe() {
  const RowRange first{0, plan_.first_rows};
  Score(first);
  Draw(first, key_, 0);
  Draw({0, plan_.twin_rows}, ~key_, first.end);
  Collect();
  return sample_ != nullptr;
}

Pending Sampler::ScoreTheRest() {
  for (int64_t begin = plan_.first_rows; begin < rows_; begin += plan_.chunk_rows) {
    const RowRange chunk{begin, std::min(rows_, begin + plan_.chunk_rows)};
    Score(chunk);
    Collect();  // The chunk before, while the device scores this one.
    if (sample_) Draw(chunk, key_, 0);
  }
  return std::move(scores_);
}

std::shared_ptr<const Sample> Sampler::Finish() {
  Collect();
  return std::move(sample_);
}

void Sampler::Score(RowRange rows) {
  scores_.Append(
      scorer_.Score(rows, sample_ ? kept_.Rows(0, rows.size()) : Matrix(), plan_.score_rows));
  ++chunks_;
}

void Sampler::Draw(RowRange rows, uint64_t key, int64_t first_slot_row) {
  backend_.RunSparse(
      DrawPicks{kept_.Rows(0, rows.size()), scorer_.latest_stats(), sample_->threshold, key,
                rows.begin, static_cast<int32_t>(plan_.slots),
                picks_.from(first_slot_row * plan_.slots), tallies_.from(first_slot_row)});
  in_flight_ = first_slot_row + rows.size();
  drawn_ = backend_.Mark();
}

void Sampler::Collect() {
  if (in_flight_ == 0) return;
  std::vector<Tally> tallies(std::exchange(in_flight_, 0));
  side_->After(*drawn_);
  tallies_.Download(*side_, tallies);

  const bool first = sample_->rows.empty();
  const int64_t rows = std::ssize(tallies) - (first ? plan_.twin_rows : 0);
  // Only logits too large for fp32 give a row more than its slots.
  bool whole = true;
  for (int64_t row = 0; row < rows; ++row) {
    most_entries_ += tallies[row].most;
    whole = whole && tallies[row].most <= plan_.slots;
  }
  Ranks* ranks = scorer_.model().ranks;
  const double worthwhile = BreakEven(scorer_.model()) * (first ? rows : kLaterAllowance * rows_);
  const bool pays = plan_.forced || most_entries_ <= worthwhile;
  const double expected = most_entries_ * (first ? static_cast<double>(rows_) / rows : 1);
  if (!OnAll(ranks, pays && whole && expected + rows_ <= plan_.most_entries)) {
    obstacle_ = OnAll(ranks, pays) ? SamplingReport::WORKSPACE : SamplingReport::FLAT_ROWS;
    sample_ = nullptr;
    return;
  }

  std::vector<int32_t> starts = {0};
  for (const Tally& tally : tallies) starts.push_back(starts.back() + tally.count);
  const DeviceArray<Pick> packed(backend_, starts.back());
  const DeviceArray on_device(backend_, starts);
  backend_.RunSparse(PackPicks{std::ssize(tallies), static_cast<int32_t>(plan_.slots),
                               picks_.data(), on_device.data(), packed.data()});
  for (int64_t row = 0; row < std::ssize(tallies); ++row) {
    (row < rows ? sample_->rows : sample_->twins)
        .push_back({packed.from(starts[row]), tallies[row].count});
  }
  sample_->buffers.push_back(packed.buffer());
  sample_->bytes += starts.back() * sizeof(Pick);
}

}  // namespace lossd
