#include "engine/plans/sample.h"

#include <algorithm>

#include "kernels/sparse/kernels.h"

namespace lossd {
namespace {

using v1::SamplingReport;

// Once the first chunk is past, the other way is to recompute, so flatter rows are put up with.
constexpr int64_t kLaterAllowance = 2;

// The most entries that any draw could have given, or infinity if a row had too few slots. Only
// logits too large for fp32 do that.
double MostEntries(std::span<const Tally> tallies, int64_t slots) {
  double most = 0;
  for (const Tally& tally : tallies) most += tally.most <= slots ? tally.most : INFINITY;
  return most;
}

}  // namespace

bool Sample::Settle(Backend& backend) {
  if (!deferred_) return true;
  const Deferred last = *std::exchange(deferred_, std::nullopt);
  std::vector<Tally> tallies(last.rows);
  last.tallies.Download(backend, tallies);
  if (MostEntries(tallies, last.slots) > last.capacity) return false;
  AddLines(tallies, 0);
  return true;
}

void Sample::AddLines(std::span<const Tally> tallies, int64_t twin_rows) {
  const Pick* picks = buffers_.back().data();
  for (int64_t row = 0; row < std::ssize(tallies); picks += tallies[row++].count) {
    const bool twin = row >= std::ssize(tallies) - twin_rows;
    (twin ? twins : rows).push_back({picks, tallies[row].count});
  }
}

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
      sample_(std::make_shared<Sample>()) {
  sample_->threshold = static_cast<float>(sampling.threshold());
}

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
    DrawTheLast();
    undrawn_ = {begin, std::min(rows_, begin + plan_.chunk_rows)};
    Score(undrawn_);
    Collect();  // The chunk before, while the device scores this one.
  }
  return std::move(scores_);
}

void Sampler::DrawTheLast() {
  if (sample_ && undrawn_.size() > 0) Draw(std::exchange(undrawn_, {0, 0}), key_, 0);
}

std::shared_ptr<Sample> Sampler::Finish() {
  plan_.defers ? Defer() : Collect();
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
  drawn_ = backend_.Record();
}

void Sampler::Collect() {
  if (in_flight_ == 0) return;
  std::vector<Tally> tallies(std::exchange(in_flight_, 0));
  side_->WaitFor(*drawn_);
  tallies_.Download(*side_, tallies);

  const int64_t twin_rows = sample_->rows.empty() ? plan_.twin_rows : 0;
  const int64_t rows = std::ssize(tallies) - twin_rows;
  most_entries_ += MostEntries(std::span(tallies).first(rows), plan_.slots);
  const bool first = twin_rows > 0;
  const double worthwhile = BreakEven(scorer_.model()) * (first ? rows : kLaterAllowance * rows_);
  const bool pays = plan_.forced || most_entries_ <= worthwhile;
  const double expected = most_entries_ * (first ? static_cast<double>(rows_) / rows : 1);
  Ranks* ranks = scorer_.model().ranks;
  if (!OnAll(ranks, pays && expected + rows_ <= plan_.most_entries)) {
    obstacle_ = OnAll(ranks, pays) ? SamplingReport::WORKSPACE : SamplingReport::FLAT_ROWS;
    sample_ = nullptr;
    return;
  }
  int64_t count = 0;
  for (const Tally& tally : tallies) count += tally.count;
  Pack(std::ssize(tallies), count);
  sample_->AddLines(tallies, twin_rows);
}

void Sampler::Defer() {
  if (in_flight_ == 0) return;
  const double mean = most_entries_ / std::ssize(sample_->rows);
  const double each =
      plan_.forced ? INFINITY : std::max(BreakEven(scorer_.model()), kLaterAllowance * mean);
  const double wanted = std::min<double>(each, plan_.slots) * in_flight_;
  const double room = plan_.most_entries - rows_ - most_entries_;
  const auto capacity = static_cast<int64_t>(std::min(wanted, room));
  Pack(in_flight_, capacity);
  sample_->cramped = room < wanted;
  sample_->deferred_ = {tallies_, in_flight_, plan_.slots, capacity};
}

void Sampler::Pack(int64_t rows, int64_t capacity) {
  const DeviceArray<Pick>& packed = sample_->buffers_.emplace_back(backend_, capacity);
  sample_->bytes += capacity * sizeof(Pick);
  backend_.RunSparse(PackPicks{rows, static_cast<int32_t>(plan_.slots), picks_.data(),
                               tallies_.data(), capacity, packed.data()});
}

}  // namespace lossd
