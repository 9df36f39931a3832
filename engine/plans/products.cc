#include "engine/plans/products.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lossd {
namespace {

// Scales fp32 sums of M * weight into the hidden gradient.
class HiddenWriter {
 public:
  HiddenWriter(const BoundModel& model, const Selection& selection, const Factors& factors,
               const Sinks& sinks)
      : model_(model), out_(sinks.hidden), on_final_(sinks.on_final) {
    if (!out_) return;
    if (!sinks.accumulate && selection.size() < out_.rows) Clear(model.backend, out_);
    std::vector<int32_t> rows = sinks.HiddenRowsOf(selection);
    rows_ = DeviceArray(model.backend, rows);
    if (on_final_) {
      lowest_ = std::move(rows);
      lowest_.push_back(out_.rows);
      std::partial_sum(lowest_.rbegin(), lowest_.rend(), lowest_.rbegin(),
                       [](int32_t a, int32_t b) { return std::min(a, b); });
    }
    scales_ = DeviceArray(model.backend, factors.hidden);
    targets_ = DeviceArray(model.backend, factors.targets);
    residuals_ = DeviceArray(model.backend, factors.residual);
  }

  // `sums` holds the selection's rows from `first` on. All before them have been written.
  void Write(int64_t first, const Matrix& sums) const {
    const Term residual = residuals_.data() == nullptr
                              ? Term{}
                              : Term{model_.weight, targets_.from(first), residuals_.from(first)};
    model_.backend.Run(CombineRows{
        sums.rows, out_, rows_.from(first), {sums, nullptr, scales_.from(first)}, residual});
    if (on_final_) on_final_(lowest_[first + sums.rows]);
  }

 private:
  const BoundModel& model_;
  Matrix out_;
  std::function<void(int64_t)> on_final_;
  std::vector<int32_t> lowest_;  // [i]: the lowest row that the selection's rows from i on go to
  DeviceArray<int32_t> rows_;
  DeviceArray<float> scales_;
  DeviceArray<int32_t> targets_;
  DeviceArray<float> residuals_;
};

// Brings the selected rows of `kept` together, moving no more than were dropped, and reorders the
// selection to match. Those that have a row in `early` stay among them, and move there too. Returns
// where they now begin.
int64_t CloseGaps(Backend& backend, Selection& selection, RowRange range, const Matrix& kept,
                  const Matrix& early) {
  const int64_t size = selection.size();
  if (size == range.size()) return 0;
  const auto before = [&](int64_t slot) {
    return std::lower_bound(selection.rows.begin(), selection.rows.end(), range.begin + slot) -
           selection.rows.begin();
  };
  const int64_t begin = early.rows - before(early.rows);
  const int64_t first_inside = before(begin);
  const int64_t end_inside = before(begin + size);
  Selection packed{std::vector<int32_t>(size), std::vector<RowGrad>(size)};
  std::vector<int32_t> from;
  std::vector<int32_t> to;
  for (int64_t slot = 0, inside = first_inside, outside = 0; slot < size; ++slot) {
    const bool stays = inside < end_inside && selection.rows[inside] == range.begin + begin + slot;
    if (outside == first_inside) outside = end_inside;
    const int64_t taken = stays ? inside++ : outside++;
    packed.rows[slot] = selection.rows[taken];
    packed.grads[slot] = selection.grads[taken];
    if (!stays) {
      from.push_back(selection.rows[taken] - range.begin);
      to.push_back(begin + slot);
    }
  }
  selection = std::move(packed);
  const DeviceArray sources(backend, from);
  const DeviceArray slots(backend, to);
  backend.Run(CombineRows{std::ssize(from), kept, slots.data(), {kept, sources.data()}});
  backend.Run(CombineRows{first_inside, early, slots.data(), {early, sources.data()}});
  return begin;
}

class Sweeper {
 public:
  Sweeper(Scorer& scorer, const Selection& selection, const Sweep& sweep, const Sinks& sinks,
          const Context& context)
      : model_(scorer.model()),
        backend_(model_.backend),
        sweep_(sweep),
        widest_(Agreed(model_.ranks, model_.weight.rows)),
        context_(context),
        tiles_(scorer.Recompute(selection)),
        writer_(model_, selection, tiles_.factors, sinks),
        hidden_(model_.Rows(selection.rows)),
        tile_(backend_, model_.weight.dtype, sweep.rows, sweep.cols) {}

  // Visits the tiles of `rows` of the selection, a slice of the vocabulary at a time.
  void Run(RowRange rows, bool for_hidden, const Matrix& weight, const Matrix& bias) {
    const int64_t vocab = model_.weight.rows;
    const int64_t width = model_.weight.cols;
    const bool one_slice = sweep_.cols >= widest_;
    const int64_t held_rows = one_slice ? std::min(sweep_.rows, rows.size()) : rows.size();
    const Scratch hidden_sums =
        for_hidden ? Scratch(backend_, DType::kF32, held_rows, width) : Scratch();
    const Scratch weight_sums = weight && weight.dtype != DType::kF32 && rows.size() > sweep_.rows
                                    ? Scratch(backend_, DType::kF32, sweep_.cols, width)
                                    : Scratch();
    const float unit = tiles_.factors.weight.front();

    for (int64_t col = 0; col < widest_; col += sweep_.cols) {
      const int64_t cols = std::min(sweep_.cols, vocab - col);
      const Matrix slice = weight_sums ? weight_sums.Rows(0, cols) : weight.Rows(col, cols);
      for (int64_t row = rows.begin; row < rows.end; row += sweep_.rows) {
        context_.CheckInterrupt();
        if (model_.ranks != nullptr) model_.ranks->All(true);  // There the others learn of it.
        const int64_t count = std::min(sweep_.rows, rows.end - row);
        const Matrix sums = hidden_sums.Rows(one_slice ? 0 : row - rows.begin, count);
        const Matrix m = tile_.Rows(0, count).Cols(0, cols);
        const Matrix x = hidden_.Block(row, count);
        if (cols > 0) tiles_.fill(row, x, col, m);
        if (cols > 0 && for_hidden) {
          backend_.RunGemm({m, false, model_.weight.Rows(col, cols), false, sums, 1, col > 0});
        }
        if (for_hidden && col + sweep_.cols >= widest_) writer_.Write(row, sums);
        if (cols == 0) continue;
        ++count_;
        const bool add = row > rows.begin;
        if (weight) backend_.RunGemm({m, true, x, false, slice, unit, add});
        if (bias) backend_.SumRows({m, m.rows, bias.Cols(col, cols), nullptr, unit, add});
      }
      if (weight_sums) CopyRows(backend_, weight.Rows(col, cols), slice);
    }
  }

  int64_t count() const { return count_; }

 private:
  const BoundModel& model_;
  Backend& backend_;
  Sweep sweep_;
  int64_t widest_;  // Ranks walk one grid of tiles, so a shorter slice's last ones may be empty.
  const Context& context_;
  Tiles tiles_;
  HiddenWriter writer_;
  RowView hidden_;
  Scratch tile_;
  int64_t count_ = 0;
};

}  // namespace

std::vector<int32_t> Sinks::HiddenRowsOf(const Selection& selection) const {
  std::vector<int32_t> rows = selection.rows;
  if (hidden_rows != nullptr) {
    for (int32_t& row : rows) row = (*hidden_rows)[row];
  }
  return rows;
}

void Clear(Backend& backend, const Sinks& sinks) {
  for (const Matrix& matrix : {sinks.hidden, sinks.weight, sinks.bias}) Clear(backend, matrix);
}

Selection Select(RowRange range, std::span<const RowGrad> grads, Ranks* ranks) {
  Selection selection;
  selection.rows.reserve(range.size());
  selection.grads.reserve(range.size());
  for (int64_t row = range.begin; row < range.end; ++row) {
    if (grads[row].is_zero()) continue;
    selection.rows.push_back(row);
    selection.grads.push_back(grads[row]);
  }
  if (ranks != nullptr) {
    ranks->RequireSame(OpenBackend({})->Hash(selection.rows.data(), 4 * selection.size(), 0).low);
  }
  return selection;
}

void MultiplyKept(Scorer& scorer, Selection selection, RowRange range, const Matrix& kept,
                  int64_t block_rows, const Sinks& sinks, Scratch early) {
  const BoundModel& model = scorer.model();
  Backend& backend = model.backend;
  const bool rewrites = scorer.Rewrites(selection);
  if (rewrites) early = {};
  const int64_t begin = CloseGaps(backend, selection, range, kept, early);
  const int64_t done = early.rows - begin;
  const int64_t rows = selection.size();
  const Matrix m = kept.Rows(begin, rows);
  const auto multiply = [&](int64_t first) {
    Scratch sums(backend, DType::kF32, std::min(block_rows, rows - first), model.weight.cols);
    backend.RunGemm({m.Rows(first, sums.rows), false, model.weight, false, sums});
    return sums;
  };
  // Started early, so that a GPU has work while the host prepares the factors.
  Scratch sums = sinks.hidden && !rewrites && done < rows ? multiply(done) : Scratch();
  Factors factors = scorer.Complete(selection, m);

  // The common part of the weight's factors stays out, in fp32, so that equal ones cost no
  // rounding.
  float unit = 0;
  for (const float factor : factors.weight) unit = MaxFinite(unit, factor);
  if (unit == 0) unit = 1;
  for (float& factor : factors.weight) factor /= unit;
  const bool uniform = std::all_of(factors.weight.begin(), factors.weight.end(),
                                   [](float factor) { return factor == 1; });
  auto scales = uniform ? DeviceArray<float>() : DeviceArray(backend, factors.weight);
  const HiddenWriter writer(model, selection, factors, sinks);
  RowView hidden = model.Rows(selection.rows);

  if (done > 0) writer.Write(0, early.Rows(begin, done));
  early = {};
  for (int64_t first = done; sinks.hidden && first < rows; first += block_rows) {
    writer.Write(first, sums ? std::exchange(sums, {}) : multiply(first));
  }
  factors.finish();
  // The rest goes onto the hidden states, which are far smaller than the matrix. Only fp16 lacks
  // the range for that, whereas its matrix has kHeadroom to spare.
  if (!uniform && m.dtype == DType::kF16) {
    if (sinks.weight || sinks.bias)
      backend.Run(CombineRows{rows, m, nullptr, {m, nullptr, scales.data()}});
    scales = {};
  }
  const RowSum bias{m, rows, sinks.bias, scales.data(), unit, sinks.accumulate};
  if (sinks.weight) {
    const Scratch scaled =
        scales.data() == nullptr ? Scratch() : Scratch(backend, m.dtype, rows, model.weight.cols);
    if (scaled) {
      Term term = hidden.From(0);
      term.scales = scales.data();
      backend.Run(CombineRows{rows, scaled, nullptr, term});
    }
    const Matrix x = scaled ? Matrix(scaled) : hidden.Block(0, rows);
    const Gemm gemm{m, true, x, false, sinks.weight, unit, sinks.accumulate};
    sinks.bias ? backend.RunGemmAndSum(gemm, bias) : backend.RunGemm(gemm);
  } else if (sinks.bias) {
    backend.SumRows(bias);
  }
}

int64_t MultiplyTiles(Scorer& scorer, const Selection& selection, const Sweep& sweep,
                      const Sinks& sinks, const Context& context) {
  Sweeper sweeper(scorer, selection, sweep, sinks, context);
  const int64_t rows = selection.size();
  const bool for_hidden = static_cast<bool>(sinks.hidden);
  if (!sweep.twice) {
    sweeper.Run({0, rows}, for_hidden, sinks.weight, sinks.bias);
    return sweeper.count();
  }
  for (int64_t first = 0; for_hidden && first < rows; first += sweep.rows) {
    sweeper.Run({first, std::min(rows, first + sweep.rows)}, true, {}, {});
  }
  if (sinks.weight || sinks.bias) sweeper.Run({0, rows}, false, sinks.weight, sinks.bias);
  return sweeper.count();
}

}  // namespace lossd
