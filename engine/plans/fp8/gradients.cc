#include "engine/plans/fp8/gradients.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "engine/plans/estimates.h"
#include "engine/scorers/dense.h"

namespace lossd {
namespace {

constexpr double kSquaredScale = static_cast<double>(kTailScale) * kTailScale;

// The gradient that a share of 1 stands for: `fraction` of a bound on the sum of the row's sizes
// off the target. Without the entropy's gradient it has the sign of the row, as a kept tail needs.
double FactorOf(const Coefficients& k, const RowStats& stats, float fraction) {
  const double threshold = TailThreshold(stats, fraction) / stats.top_prob;
  if (k.b == 0) return k.a * threshold;
  // The entropy less log_total is the sum of p * |z - top|.
  const double spread = std::max(stats.entropy - stats.log_total, 0.0f) / stats.top_prob;
  return std::fabs(k.a) * threshold + std::fabs(k.b) * (fraction * spread + threshold / 64);
}

Coefficients ForTile(const Coefficients& k, double factor, float fraction) {
  const double scale = factor != 0 ? kHeadroom * fraction / factor : 0;
  return {k.top, static_cast<float>(k.a * scale), static_cast<float>(k.b * scale), 0, 0, k.target};
}

// Its `entries` is only a guess, which is all that a product needs.
Lines SliceOf(const Lines& lines, int64_t first, int64_t count) {
  return {count, lines.entries * count / lines.count, lines.starts + first, lines.indices,
          lines.values};
}

}  // namespace

template <class Function>
void Fp8Gradients::ForEachSelected(Function function) const {
  const Scores& scores = *pass_.formula.scores();
  for (int64_t i = 0; i < selection_.size(); ++i) {
    const int32_t row = selection_.rows[i];
    function(count() > selection_.size() ? row : i,
             CoefficientsFor(pass_.task, scores, model_, row, selection_.grads[i]));
  }
}

Fp8Gradients::Fp8Gradients(BackwardPass& pass, bool all_rows, const Fp8Sweep& sweep,
                           const OperandScales& weight, int64_t widest)
    : pass_(pass),
      backend_(pass.backend),
      model_(pass.model()),
      selection_(pass.Selected()),
      rows_(all_rows ? std::vector<int32_t>(pass.rows()) : selection_.rows),
      sweep_(sweep),
      weight_(weight),
      widest_(widest),
      side_(pass.workspace.OpenSide(pass.backend.device())),
      factors_(count()),
      targets_(count(), kNoGradient),
      target_entries_(count()),
      signal_(backend_, 1) {
  if (all_rows) std::iota(rows_.begin(), rows_.end(), 0);
  const std::vector<RowStats>& stats = pass.formula.scores()->stats;
  std::vector<ListedRow> listed(count(), {.source = -1});
  float largest = 0;
  ForEachSelected([&](int64_t i, const Coefficients& k) {
    const auto factor = static_cast<float>(FactorOf(k, stats[rows_[i]], sweep.fraction));
    listed[i] = {model_.source_rows[rows_[i]], k.target, k.entry, factor};
    targets_[i] = k.target;
    target_entries_[i] = k.entry;
    largest = MaxFinite(MaxFinite(largest, k.entry), factor / sweep.fraction);
  });
  unit_ = UnitFor(largest) * kHeadroom;
  std::ranges::transform(listed, factors_.begin(),
                         [this](const ListedRow& row) { return row.factor / unit_; });
  listed_rows_ = DeviceArray(backend_, listed);
  device_factors_ = DeviceArray(backend_, factors_);
  if (pass.Wants(pass.task.model.weight)) {
    std::vector<int32_t> sources(count());
    std::ranges::transform(listed, sources.begin(), &ListedRow::source);
    sources_ = DeviceArray(backend_, sources);
  }
  backend_.Zero(signal_.data(), sizeof(Squares));
}

Fp8Gradients::Estimate Fp8Gradients::Run(std::optional<SplitColumns> kept) {
  const ProfilerRange range(backend_, "lossd FP8 gradients");
  if (kept && kept->tail) {
    if (const auto& gradient = kept->tail->weight_gradient())
      pass_.gradients.OfferWeight(*gradient);
  }
  weight_gradient_ = pass_.gradients.Weight();
  bias_gradient_ = pass_.gradients.Small().bias;
  sweep_.rows >= count() ? WalkAllRows(std::move(kept)) : WalkBlocks();
  return Judge();
}

Fp8Gradients::Block Fp8Gradients::Open(TailRows rows, bool for_head) const {
  const RowRange range = rows.range();
  Block block{std::move(rows), std::vector<int32_t>(range.size())};
  if (!for_head || !weight_gradient_) return block;
  const Term hidden{model_.AllRows(), sources_.from(range.begin),
                    device_factors_.from(range.begin)};
  block.scales = OperandScales::OfHidden(backend_, hidden, range.size());
  block.hidden = block.scales->QuantiseHidden(backend_, hidden, range.begin);
  block.quantised = backend_.Record();
  return block;
}

void Fp8Gradients::WalkAllRows(std::optional<SplitColumns> kept) {
  const bool for_hidden = pass_.Wants(pass_.task.model.hidden);
  Block block = Open(kept ? std::move(kept->rows)
                          : TailRows(backend_, {0, count()}, sweep_.fraction, sweep_.slots),
                     for_head());
  if (kept) {
    block.split = kept->split;
    block.off_target = std::move(kept->off_target);
  }
  if (kept && kept->tail) {
    const RowRange cols{0, kept->tail->cols()};
    const Columns exact(backend_, List(block, cols, false).entries, cols.end);
    kept->tail->ForEachSlice(cols, kept->slice_cols, [&](const Fp8Matrix& lines, int64_t col) {
      FinishSlice(block, lines, MultiplyLines(block, lines), SliceOf(exact, col, lines.rows), col);
      ++tiles_;
    });
  }
  const int64_t first_col = kept ? kept->cols : 0;
  kept.reset();
  if (first_col < widest_) {
    RowView hidden = model_.Rows(rows_);
    for (int64_t col = first_col; col < widest_;) {
      col = Recompute(block, hidden, col, for_hidden, for_head());
    }
  }
  if (for_head()) FinishHead(block);
  if (for_hidden) FinishHidden(block);
}

// Not all rows' picks and products fit at once. So the head's gradients take one sweep, in which
// nothing of a tile outlives it, and the hidden gradient another, block by block.
void Fp8Gradients::WalkBlocks() {
  const int64_t rows = count();
  const auto open = [&](int64_t row, bool for_hidden) {
    const RowRange range{row, std::min(rows, row + sweep_.rows)};
    return Open({backend_, range, sweep_.fraction, sweep_.slots}, !for_hidden);
  };
  RowView hidden = model_.Rows(rows_);
  for (int64_t col = 0; for_head() && col < widest_; col += sweep_.slice.cols) {
    for (int64_t row = 0; row < rows; row += sweep_.rows) {
      Block block = open(row, false);
      Recompute(block, hidden, col, false, true);
      FinishHead(block);
    }
  }
  slice_sums_ = {};
  for (int64_t row = 0; pass_.Wants(pass_.task.model.hidden) && row < rows; row += sweep_.rows) {
    Block block = open(row, true);
    for (int64_t col = 0; col < widest_; col += sweep_.slice.cols)
      Recompute(block, hidden, col, true, false);
    FinishHidden(block);
  }
}

Fp8Scratch Fp8Gradients::LinesFor(const Fp8Slice& slice, int64_t first_col, int64_t cols,
                                  int64_t rows) const {
  const Matrix unwritten = weight_gradient_.Rows(first_col, weight_gradient_.rows - first_col);
  void* start = unwritten.data;
  size_t bytes = unwritten.rows * unwritten.stride * SizeOf(unwritten.dtype);
  const int64_t stride = Fp8Matrix::StrideFor(rows);
  // A rank with fewer columns than the first may lack the room.
  if (!slice.in_gradient ||
      std::align(Fp8Matrix::StrideFor(1), cols * stride, start, bytes) == nullptr) {
    return {backend_, cols, rows};
  }
  return Fp8Scratch({static_cast<uint8_t*>(start), cols, rows, stride});
}

int64_t Fp8Gradients::Recompute(Block& block, RowView& hidden, int64_t first_col, bool for_hidden,
                                bool for_head) {
  pass_.context.CheckInterrupt();
  OnAll(pass_.context.votes, true);  // A barrier, where the other ranks learn of an interrupt.
  const RowRange rows = block.rows.range();
  const Fp8Slice slice = sweep_.SliceFrom(first_col, widest_);
  const int64_t cols = std::min(slice.cols, model_.weight.rows - first_col);
  flops_ += pass_.GemmFlops(rows.size()) * slice.cols / widest_;
  if (cols <= 0) return first_col + slice.cols;
  ++tiles_;
  if (of_tiles_.data() == nullptr) {
    std::vector<Coefficients> scaled(count());
    ForEachSelected([&](int64_t i, const Coefficients& k) {
      scaled[i] = ForTile(k, static_cast<double>(factors_[i]) * unit_, sweep_.fraction);
    });
    of_tiles_ = DeviceArray(backend_, scaled);
    options_ = model_.OptionsOf(rows_);
  }

  const Fp8Scratch lines = for_head ? LinesFor(slice, first_col, cols, rows.size()) : Fp8Scratch();
  {
    const int64_t step = std::min(slice.tile_rows, rows.size());
    const Scratch room(backend_, model_.weight.dtype, step, cols);
    const Fp8Scratch tails = for_hidden ? Fp8Scratch(backend_, step, cols) : Fp8Scratch();
    const Fp8Scratch weight =
        for_hidden ? weight_.QuantiseWeight(model_, first_col, cols) : Fp8Scratch();
    for (int64_t row = rows.begin; row < rows.end; row += step) {
      const Matrix tile = room.Rows(0, std::min(step, rows.end - row));
      const TailLayouts out{tails.Rows(0, tile.rows), lines.Cols(row - rows.begin, tile.rows)};
      FillTile(model_, options_.From(row), of_tiles_.from(row), hidden.Block(row, tile.rows),
               first_col, tile);
      block.rows.Split(model_, weight_, tile, nullptr, row, first_col, out);
      if (row + step >= rows.end) block.split = backend_.Record();
      if (for_hidden) block.rows.Multiply(model_, out.by_row, weight, row, first_col);
    }
  }
  if (for_head) {
    // The GEMM is enqueued before the host waits for the number of picks.
    const Scratch products = MultiplyLines(block, lines);
    const Columns exact(backend_, List(block, {first_col, first_col + cols}, false).entries, cols);
    FinishSlice(block, lines, products, exact, first_col);
  }
  return first_col + slice.cols;
}

std::vector<int32_t> Fp8Gradients::CountEntries(Block& block, RowRange cols, bool all) {
  side_->WaitFor(*block.split);
  const std::vector<int32_t> counts = block.rows.Counts(*side_);
  const RowRange range = block.rows.range();
  const int32_t slots = block.rows.slots();
  std::vector<int32_t> starts(range.size() + 1);
  for (int64_t row = 0; row < range.size(); ++row) {
    const int32_t target = targets_[range.begin + row];
    starts[row + 1] = starts[row];
    if (target == kNoGradient) continue;
    // Only logits too large for their type give a row more picks than it has slots.
    if (counts[row] > slots) noise_.hidden = NAN;
    const int32_t picks = std::min(counts[row], slots);
    starts[row + 1] += picks - (all ? 0 : std::exchange(block.listed[row], picks));
    starts[row + 1] += target >= cols.begin && target < cols.end ? 1 : 0;
  }
  // Each entry is listed once for either gradient.
  if (all || !pass_.Wants(pass_.task.model.hidden)) entries_ += starts.back();
  return starts;
}

Listed Fp8Gradients::List(Block& block, RowRange cols, bool all) {
  return block.rows.List(backend_, listed_rows_.from(block.rows.range().begin),
                         CountEntries(block, cols, all), cols);
}

Scratch Fp8Gradients::MultiplyLines(const Block& block, const Fp8Matrix& lines) {
  if (!weight_gradient_) return {};
  // In fp32, as the hidden states are not centred: the targets' entries may cancel most of this.
  Scratch products(backend_, DType::kF32, lines.rows, model_.width());
  backend_.RunFp8Gemm({lines, block.hidden, products});
  return products;
}

void Fp8Gradients::FinishSlice(const Block& block, const Fp8Matrix& lines, const Matrix& products,
                               const Lines& exact, int64_t first_col) {
  const RowRange rows = block.rows.range();
  const int64_t cols = lines.rows;
  const bool first = rows.begin == 0;
  const bool last = rows.end == count();
  if (bias_gradient_) {
    const Scratch sums(backend_, DType::kF32, 1, cols);
    SumLines(backend_, exact, sums);
    const Matrix factors{device_factors_.from(rows.begin), DType::kF32, 1, rows.size(),
                         rows.size()};
    backend_.Run(SumTail{lines, factors, unit_ / kTailScale, static_cast<const float*>(sums.data),
                         static_cast<float*>(bias_gradient_.At(first_col)), !first});
  }
  // Last, as it may overwrite the lines.
  if (weight_gradient_) {
    if (!last && !slice_sums_)
      slice_sums_ = Scratch(backend_, DType::kF32, sweep_.slice.cols, model_.width());
    backend_.Run(
        ProductWithTail{{exact, model_.AllRows(),
                         last ? weight_gradient_.Rows(first_col, cols) : slice_sums_.Rows(0, cols),
                         nullptr, last ? &signal_.data()->weight : nullptr, unit_},
                        {products, 1, block.scales->features(), unit_, nullptr, nullptr,
                         first ? Matrix() : slice_sums_.Rows(0, cols)}});
  }
}

void Fp8Gradients::FinishHead(Block& block) {
  if (!block.split) return;  // The slice lies past this rank's last column.
  const RowRange range = block.rows.range();
  const std::vector<RowTally> tallies = block.rows.Tallies(*side_);
  std::vector<float> noise(range.size());
  if (block.scales) {
    side_->WaitFor(*block.quantised);
    side_->Download(noise.data(), block.scales->noise().data, 4 * range.size());
  }
  block.hidden = {};
  for (int64_t row = 0; row < range.size(); ++row) {
    const double factor = factors_[range.begin + row];
    const double squares = factor != 0 ? tallies[row].tail.squares / kSquaredScale : 0;
    noise_.weight += squares * noise[row];
    if (bias_gradient_) noise_.bias += squares * factor * factor * E5M2::kVariance;
  }
}

void Fp8Gradients::FinishHidden(Block& block) {
  const RowRange range = block.rows.range();
  const RowRange cols{0, model_.weight.rows};
  const Sinks sinks = pass_.gradients.Hidden();
  if (range.begin == 0 && count() < sinks.hidden.rows) Clear(backend_, sinks.hidden);
  const auto part = std::span(rows_).subspan(range.begin, range.size());
  const DeviceArray rows(backend_, sinks.HiddenRowsOf({{part.begin(), part.end()}, {}}));
  if (block.off_target) {
    ScaleOffTarget(block.off_target, sinks.hidden, rows.data());
    CountEntries(block, cols, true);
  } else {
    block.rows.AddProducts(model_, weight_, List(block, cols, true), unit_,
                           device_factors_.from(range.begin), sinks.hidden, rows.data());
  }
  if (range.end == count() && sinks.on_final) sinks.on_final(sinks.hidden.rows);
  const std::vector<RowTally> tallies = block.rows.Tallies(*side_);
  for (int64_t row = 0; row < range.size(); ++row) {
    const double factor = factors_[range.begin + row];
    if (factor == 0) continue;
    const auto& [sums, pick_squares] = tallies[row];
    noise_.hidden += factor * factor * sums.noise / kSquaredScale;
    entry_squares_ += factor * factor * (sums.squares / kSquaredScale + pick_squares);
  }
}

void Fp8Gradients::ScaleOffTarget(const Matrix& sums, const Matrix& out,
                                  const int32_t* out_rows) const {
  // A row without a gradient is not read, as its sum need not be finite.
  std::vector<int32_t> read(count(), -1);
  for (const int32_t row : selection_.rows) read[row] = row;
  const DeviceArray rows(backend_, read);
  const DeviceArray targets(backend_, targets_);
  const DeviceArray entries(backend_, target_entries_);
  const CastMatrix& weight = model_.weight;
  backend_.Run(CombineRows{count(),
                           out,
                           out_rows,
                           {sums, rows.data(), device_factors_.data(), unit_},
                           {weight.stored, targets.data(), entries.data(), 1, weight.rounding()}});
}

// The roundings are independent, so their variances add up, over ranks too.
Fp8Gradients::Estimate Fp8Gradients::Judge() {
  pass_.gradients.JoinRanks();
  backend_.Run(AddSquare{pass_.gradients.Hidden().hidden, unit_, &signal_.data()->hidden});
  backend_.Run(AddSquare{bias_gradient_, unit_, &signal_.data()->bias});
  struct Totals {
    Squares signal;
    Squares noise;
    int64_t entries;
    double by_mean;  // entry_squares_ times the squared norm of the weight's mean row
  };
  Totals own{{}, noise_, entries_, 0};
  std::vector<float> means(model_.width());
  side_->Download(means.data(), weight_.features().means.data, 4 * model_.width());
  for (const double mean : means) own.by_mean += entry_squares_ * mean * mean;
  signal_.Download(backend_, {&own.signal, 1});
  const std::vector<Totals> ranks = model_.communicator != nullptr
                                        ? FromAll(model_, DeviceArray(backend_, std::vector{own}))
                                        : std::vector{own};

  // The first rank has the whole hidden gradient.
  Totals sum{{.hidden = ranks.front().signal.hidden}, {}, 0, 0};
  for (const Totals& each : ranks) {
    sum.signal.weight += each.signal.weight;
    sum.signal.bias += each.signal.bias;
    sum.noise.hidden += each.noise.hidden;
    sum.noise.weight += each.noise.weight;
    sum.noise.bias += each.noise.bias;
    sum.entries += each.entries;
    sum.by_mean += each.by_mean;
  }
  double worst = 0;
  for (const auto part : {&Squares::hidden, &Squares::weight, &Squares::bias}) {
    if (!std::isfinite(sum.signal.*part + sum.noise.*part)) return {NAN, NAN, sum.entries};
    worst = std::max(worst, RelativeVariance(sum.noise.*part, sum.signal.*part));
  }
  // Beside the result, each entry was rounded. The mean row cancels in the hidden gradient, but
  // those errors times it do not.
  const double of_entries = sum.signal.hidden != 0 ? sum.by_mean / sum.signal.hidden : 0;
  const double rounding = RoundingOf(model_.weight.dtype) * std::sqrt(1 + of_entries);
  // In fp32, which hides the order in which threads added to the sums.
  return {static_cast<float>(std::sqrt(worst)), static_cast<float>(rounding), sum.entries};
}

}  // namespace lossd
