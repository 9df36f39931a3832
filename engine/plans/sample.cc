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

double BreakEven(const BoundModel& model) {
  const DeviceProfile& device = model.backend.profile();
  const bool fp32 = model.weight.dtype == DType::kF32;
  return model.weight.rows / (fp32 ? device.gather_cost_fp32 : device.gather_cost_16_bit);
}

Sampler::Sampler(Scorer& scorer, Votes* votes, int64_t rows, const v1::Sampling& sampling,
                 const SampleTiling& tiling, bool may_defer, std::unique_ptr<Backend> side)
    : scorer_(scorer),
      votes_(votes),
      backend_(scorer.model().backend),
      side_(std::move(side)),
      rows_(rows),
      tiling_(tiling),
      defers_(tiling.defers && may_defer),
      key_(Stir(Stir(Stir(0, sampling.seed()), sampling.call()),
                scorer.model().options.first_token)),
      kept_(backend_, scorer.model().weight.dtype, tiling.chunk_rows, scorer.model().weight.rows),
      picks_(backend_, tiling.drawn_rows() * tiling.slots),
      tallies_(backend_, tiling.drawn_rows()),
      sample_(std::make_shared<Sample>()) {
  sample_->threshold = static_cast<float>(sampling.threshold());
}

bool Sampler::Probe() {
  const RowRange first{0, tiling_.first_rows};
  Score(first);
  Draw(first, key_, 0);
  Draw({0, tiling_.twin_rows}, ~key_, first.end);
  Collect();
  return sample_ != nullptr;
}

Pending Sampler::ScoreTheRest() {
  for (int64_t begin = tiling_.first_rows; begin < rows_; begin += tiling_.chunk_rows) {
    DrawTheLast();
    undrawn_ = {begin, std::min(rows_, begin + tiling_.chunk_rows)};
    Score(undrawn_);
    Collect();  // The chunk before, while the device scores this one.
  }
  return std::move(scores_);
}

void Sampler::DrawTheLast() {
  if (sample_ && undrawn_.size() > 0) Draw(std::exchange(undrawn_, {0, 0}), key_, 0);
}

std::shared_ptr<Sample> Sampler::Finish() {
  defers_ ? Defer() : Collect();
  return std::move(sample_);
}

void Sampler::Score(RowRange rows) {
  scores_.Append(
      scorer_.Score(rows, sample_ ? kept_.Rows(0, rows.size()) : Matrix(), tiling_.score_rows));
  ++chunks_;
}

void Sampler::Draw(RowRange rows, uint64_t key, int64_t first_slot_row) {
  backend_.Run(DrawPicks{kept_.Rows(0, rows.size()), scorer_.latest_stats(), sample_->threshold,
                         key, rows.begin, static_cast<int32_t>(tiling_.slots),
                         picks_.from(first_slot_row * tiling_.slots),
                         tallies_.from(first_slot_row)});
  in_flight_ = first_slot_row + rows.size();
  drawn_ = backend_.Record();
}

void Sampler::Collect() {
  if (in_flight_ == 0) return;
  std::vector<Tally> tallies(std::exchange(in_flight_, 0));
  side_->WaitFor(*drawn_);
  tallies_.Download(*side_, tallies);

  const int64_t twin_rows = sample_->rows.empty() ? tiling_.twin_rows : 0;
  const int64_t rows = std::ssize(tallies) - twin_rows;
  most_entries_ += MostEntries(std::span(tallies).first(rows), tiling_.slots);
  const bool first = twin_rows > 0;
  const double worthwhile = BreakEven(scorer_.model()) * (first ? rows : kLaterAllowance * rows_);
  const bool pays = tiling_.forced || most_entries_ <= worthwhile;
  const double expected = most_entries_ * (first ? static_cast<double>(rows_) / rows : 1);
  if (!OnAll(votes_, pays && expected + rows_ <= tiling_.most_entries)) {
    obstacle_ = OnAll(votes_, pays) ? SamplingReport::WORKSPACE : SamplingReport::FLAT_ROWS;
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
      tiling_.forced ? INFINITY : std::max(BreakEven(scorer_.model()), kLaterAllowance * mean);
  const double wanted = std::min<double>(each, tiling_.slots) * in_flight_;
  const double room = tiling_.most_entries - rows_ - most_entries_;
  const auto capacity = static_cast<int64_t>(std::min(wanted, room));
  Pack(in_flight_, capacity);
  sample_->cramped = room < wanted;
  sample_->deferred_ = {tallies_, in_flight_, tiling_.slots, capacity};
}

void Sampler::Pack(int64_t rows, int64_t capacity) {
  const DeviceArray<Pick>& packed = sample_->buffers_.emplace_back(backend_, capacity);
  sample_->bytes += capacity * sizeof(Pick);
  backend_.Run(PackPicks{rows, static_cast<int32_t>(tiling_.slots), picks_.data(), tallies_.data(),
                         capacity, packed.data()});
}

}  // namespace lossd
