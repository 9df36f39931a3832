#include "engine/plans/fp8/gradients.h"

#include <algorithm>
#include <cmath>

#include "engine/plans/estimates.h"
#include "engine/scorers/dense.h"
#include "kernels/fp8/product.h"
#include "kernels/fp8/transpose.h"

namespace lossd {
namespace {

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

Fp8Gradients::Fp8Gradients(BackwardPass& pass, const Selection& selection, const Fp8Sweep& sweep,
                           const OperandScales& weight, int64_t widest)
    : pass_(pass),
      backend_(pass.backend),
      model_(pass.model()),
      selection_(selection),
      sweep_(sweep),
      weight_(weight),
      widest_(widest),
      side_(pass.workspace.OpenSide(pass.backend.device())),
      coefficients_(selection.size()),
      factors_(selection.size()),
      signal_(backend_, 1) {
  const Scores& scores = *pass.formula.scores();
  std::vector<double> factors(selection.size());
  std::vector<int32_t> sources(selection.size(), -1);
  float largest = 0;
  for (int64_t i = 0; i < selection.size(); ++i) {
    if (selection.grads[i].is_zero()) continue;
    const int32_t row = selection.rows[i];
    coefficients_[i] = CoefficientsFor(pass.task, scores, model_, row, selection.grads[i]);
    factors[i] = FactorOf(coefficients_[i], scores.stats[row], sweep.fraction);
    sources[i] = model_.source_rows[row];
    largest = MaxFinite(MaxFinite(largest, coefficients_[i].entry), factors[i] / sweep.fraction);
  }
  unit_ = UnitFor(largest) * kHeadroom;
  std::ranges::transform(factors, factors_.begin(), [this](double each) { return each / unit_; });
  device_factors_ = DeviceArray(backend_, factors_);
  sources_ = DeviceArray(backend_, sources);
  backend_.Zero(signal_.data(), sizeof(Squares));
}

Fp8Gradients::Estimate Fp8Gradients::Run(std::optional<KeptTail> kept) {
  const ProfilerRange range(backend_, "lossd FP8 gradients");
  weight_gradient_ = pass_.gradients.Weight();
  bias_gradient_ = pass_.gradients.Small().bias;
  sweep_.rows >= selection_.size() ? WalkAllRows(std::move(kept)) : WalkBlocks();
  return Judge();
}

Fp8Gradients::Block Fp8Gradients::Open(TailRows rows, bool for_head) const {
  const RowRange range = rows.range();
  Block block{std::move(rows), std::vector<RowTally>(range.size())};
  if (!for_head || !weight_gradient_) return block;
  const Term hidden{model_.AllRows(), sources_.from(range.begin),
                    device_factors_.from(range.begin)};
  block.scales = OperandScales::OfHidden(backend_, hidden, range.size());
  block.hidden = block.scales->QuantiseHidden(backend_, hidden, range.begin);
  return block;
}

void Fp8Gradients::WalkAllRows(std::optional<KeptTail> kept) {
  const bool for_hidden = pass_.Wants(pass_.task.model.hidden);
  Block block = Open(
      kept ? std::move(kept->rows)
           : TailRows(model_, {0, selection_.size()}, sweep_.fraction, sweep_.slots, for_hidden),
      for_head());
  if (kept && for_head()) {
    const Fp8Matrix& tail = kept->tail;
    const Columns exact(backend_, List(block, *kept->split, {0, tail.cols}, false).entries,
                        tail.cols);
    for (int64_t col = 0; col < tail.cols; col += kept->slice_cols, ++tiles_) {
      const int64_t cols = std::min(kept->slice_cols, tail.cols - col);
      FinishSlice(block, MultiplyTransposed(block, tail.Cols(col, cols)), SliceOf(exact, col, cols),
                  col);
    }
  }
  const int64_t first_col = kept ? kept->cols : 0;
  kept.reset();
  if (first_col < widest_) {
    RowView hidden = model_.Rows(selection_.rows);
    for (int64_t col = first_col; col < widest_; col += sweep_.cols) {
      Recompute(block, hidden, col, for_hidden, for_head());
    }
  }
  if (for_head()) FinishHead(block);
  if (for_hidden) FinishHidden(block);
}

// Not all rows' picks and products fit at once. So the head's gradients take one sweep, in which
// nothing of a tile outlives it, and the hidden gradient another, block by block.
void Fp8Gradients::WalkBlocks() {
  const int64_t rows = selection_.size();
  const auto open = [&](int64_t row, bool for_hidden) {
    return Open({model_,
                 {row, std::min(rows, row + sweep_.rows)},
                 sweep_.fraction,
                 sweep_.slots,
                 for_hidden},
                !for_hidden);
  };
  RowView hidden = model_.Rows(selection_.rows);
  for (int64_t col = 0; for_head() && col < widest_; col += sweep_.cols) {
    for (int64_t row = 0; row < rows; row += sweep_.rows) {
      Block block = open(row, false);
      Recompute(block, hidden, col, false, true);
      FinishHead(block);
    }
  }
  slice_sums_ = {};
  for (int64_t row = 0; pass_.Wants(pass_.task.model.hidden) && row < rows; row += sweep_.rows) {
    Block block = open(row, true);
    for (int64_t col = 0; col < widest_; col += sweep_.cols)
      Recompute(block, hidden, col, true, false);
    FinishHidden(block);
  }
}

void Fp8Gradients::Recompute(Block& block, RowView& hidden, int64_t first_col, bool for_hidden,
                             bool for_head) {
  pass_.context.CheckInterrupt();
  OnAll(pass_.context.votes, true);  // A barrier, where the other ranks learn of an interrupt.
  const RowRange rows = block.rows.range();
  const int64_t cols = std::min(sweep_.cols, model_.weight.rows - first_col);
  flops_ += pass_.GemmFlops(rows.size()) * std::min(sweep_.cols, widest_ - first_col) / widest_;
  if (cols <= 0) return;
  ++tiles_;
  if (of_tiles_.data() == nullptr) {
    std::vector<Coefficients> scaled(selection_.size());
    for (int64_t i = 0; i < selection_.size(); ++i) {
      scaled[i] =
          ForTile(coefficients_[i], static_cast<double>(factors_[i]) * unit_, sweep_.fraction);
    }
    of_tiles_ = DeviceArray(backend_, scaled);
    options_ = model_.OptionsOf(selection_.rows);
  }

  const Fp8Scratch tail(backend_, rows.size(), cols);
  {
    const Scratch tile(backend_, model_.weight.dtype, rows.size(), cols);
    FillTile(model_, options_.From(rows.begin), of_tiles_.from(rows.begin),
             hidden.Block(rows.begin, rows.size()), first_col, tile);
    block.rows.Split(model_, weight_, tile, nullptr, rows.begin, first_col, tail);
  }
  const std::shared_ptr<const Event> split = backend_.Record();
  if (for_hidden) {
    block.rows.Multiply(backend_, tail, weight_.QuantiseWeight(model_, first_col, cols), rows.begin,
                        first_col);
  }
  if (!for_head) return;
  // Both GEMMs are enqueued before the host waits for the number of picks.
  const Fp8Scratch transposed = MultiplyTransposed(block, tail);
  const Columns exact(backend_, List(block, *split, {first_col, first_col + cols}, false).entries,
                      cols);
  FinishSlice(block, transposed, exact, first_col);
}

Fp8Gradients::Listed Fp8Gradients::List(Block& block, const Event& split, RowRange cols, bool all) {
  side_->WaitFor(split);
  const std::vector<RowTally> before = std::exchange(block.tallies, block.rows.Tallies(*side_));
  const RowRange range = block.rows.range();
  const int32_t slots = block.rows.slots();
  std::vector<ListedRow> rows(range.size(), {.target = -1});
  std::vector<int32_t> starts(range.size() + 1);
  for (int64_t row = 0, i = range.begin; i < range.end; ++row, ++i) {
    if (!selection_.grads[i].is_zero()) {
      const Coefficients& k = coefficients_[i];
      // Only logits too large for their type give a row more picks than it has slots.
      if (block.tallies[row].picks > slots) noise_.hidden = NAN;
      rows[row] = {model_.source_rows[selection_.rows[i]],
                   starts[row],
                   all ? 0 : std::min(before[row].picks, slots),
                   std::min(block.tallies[row].picks, slots),
                   k.target >= cols.begin && k.target < cols.end ? k.target : -1,
                   k.entry,
                   factors_[i] * unit_};
    }
    starts[row + 1] = starts[row] + rows[row].entries();
  }
  const int64_t count = starts.back();
  if (all || !pass_.Wants(pass_.task.model.hidden)) entries_ += count;
  Listed out{{backend_, starts}, {backend_, count}, {backend_, count}, {backend_, count}, {}};
  out.entries = {count, out.rows.data(), out.columns.data(), out.values.data()};
  const DeviceArray on_device(backend_, rows);
  backend_.Run(ListPicks{range.size(), on_device.data(), slots, block.rows.picks(),
                         static_cast<int32_t>(cols.begin), out.entries});
  return out;
}

Fp8Scratch Fp8Gradients::MultiplyTransposed(const Block& block, const Fp8Matrix& tail) {
  Fp8Scratch transposed(backend_, tail.cols, tail.rows);
  backend_.Run(TransposeBytes{tail, transposed});
  if (!weight_gradient_) return transposed;
  slice_products_ = Scratch(backend_, DType::kF32, tail.cols, model_.width());
  backend_.RunFp8Gemm({transposed, block.hidden, slice_products_});
  return transposed;
}

void Fp8Gradients::FinishSlice(const Block& block, const Fp8Matrix& transposed, const Lines& exact,
                               int64_t first_col) {
  const RowRange rows = block.rows.range();
  const int64_t cols = transposed.rows;
  const bool first = rows.begin == 0;
  const bool last = rows.end == selection_.size();
  if (weight_gradient_) {
    if (!last && !slice_sums_)
      slice_sums_ = Scratch(backend_, DType::kF32, sweep_.cols, model_.width());
    const Scratch products = std::exchange(slice_products_, {});
    backend_.Run(
        ProductWithTail{{exact, model_.AllRows(),
                         last ? weight_gradient_.Rows(first_col, cols) : slice_sums_.Rows(0, cols),
                         nullptr, last ? &signal_.data()->weight : nullptr, unit_},
                        {products, block.scales->features(), unit_, nullptr, nullptr,
                         first ? Matrix() : slice_sums_.Rows(0, cols)}});
  }
  if (bias_gradient_) {
    const Scratch sums(backend_, DType::kF32, 1, cols);
    SumLines(backend_, exact, sums);
    const Matrix factors{device_factors_.from(rows.begin), DType::kF32, 1, rows.size(),
                         rows.size()};
    backend_.Run(SumTail{transposed, factors, unit_ / kTailScale,
                         static_cast<const float*>(sums.data),
                         static_cast<float*>(bias_gradient_.At(first_col)), !first});
  }
}

void Fp8Gradients::FinishHead(Block& block) {
  const RowRange range = block.rows.range();
  std::vector<float> noise(range.size());
  if (block.scales) backend_.Download(noise.data(), block.scales->noise().data, 4 * range.size());
  block.hidden = {};
  for (int64_t row = 0; row < range.size(); ++row) {
    const double factor = factors_[range.begin + row];
    const double squares = factor != 0 ? block.tallies[row].tail.squares : 0;
    noise_.weight += squares * noise[row];
    if (bias_gradient_) noise_.bias += squares * factor * factor * E5M2::kVariance;
  }
}

void Fp8Gradients::FinishHidden(Block& block) {
  const RowRange range = block.rows.range();
  const Listed exact = List(block, *backend_.Record(), {0, model_.weight.rows}, true);
  const Sinks sinks = pass_.gradients.Hidden();
  if (range.begin == 0 && selection_.size() < sinks.hidden.rows) Clear(backend_, sinks.hidden);
  const auto part = std::span(selection_.rows).subspan(range.begin, range.size());
  const DeviceArray rows(backend_, sinks.HiddenRowsOf({{part.begin(), part.end()}, {}}));
  const Lines lines{range.size(), exact.entries.count, exact.starts.data(), exact.columns.data(),
                    exact.values.data()};
  const CastMatrix& weight = model_.weight;
  backend_.Run(ProductWithTail{{lines, weight.stored, sinks.hidden, rows.data(), nullptr, 1,
                                weight.casts() ? weight.dtype : DType::kF32},
                               {block.rows.products(),
                                weight_.features(),
                                unit_,
                                device_factors_.from(range.begin),
                                block.rows.tallies(),
                                {}}});
  if (range.end == selection_.size() && sinks.on_final) sinks.on_final(sinks.hidden.rows);
  for (int64_t row = 0; row < range.size(); ++row) {
    const double factor = factors_[range.begin + row];
    if (factor == 0) continue;
    const TailSums& sums = block.tallies[row].tail;
    noise_.hidden += factor * factor * sums.noise;
    entry_squares_ += factor * factor * (sums.squares + sums.pick_squares);
  }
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
  signal_.Download(backend_, {&own.signal, 1});
  std::vector<float> means(model_.width());
  backend_.Download(means.data(), weight_.features().means.data, 4 * model_.width());
  for (const double mean : means) own.by_mean += entry_squares_ * mean * mean;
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
