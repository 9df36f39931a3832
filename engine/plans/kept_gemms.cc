#include "engine/plans/kept_gemms.h"

#include <algorithm>
#include <utility>

namespace lossd {
namespace {

// Brings the selected rows of `kept` together, moving no more than were dropped, and reorders the
// selection to match. Those that have a row in `early` stay among them, and move there too. Returns
// where they now begin.
int64_t CloseGaps(Backend& backend, Selection& selection, RowRange range, const Kept& kept,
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
  kept.ForEachPart([&](const Matrix& part, int64_t /*first_col*/) {
    backend.Run(CombineRows{std::ssize(from), part, slots.data(), {part, sources.data()}});
  });
  backend.Run(CombineRows{first_inside, early, slots.data(), {early, sources.data()}});
  return begin;
}

}  // namespace

void MultiplyByWeight(const BoundModel& model, const Kept& kept, const Matrix& out) {
  kept.ForEachPart(
      [&](const Matrix& part, int64_t col) { model.HiddenGemm(part, col, out, 1, col > 0); });
}

KeptGemms::KeptGemms(Scorer& scorer, Selection selection, RowRange range, const Kept& kept,
                     const Matrix& early, int64_t redo_rows)
    : scorer_(scorer),
      model_(scorer.model()),
      redo_rows_(redo_rows),
      rewrites_(scorer.Rewrites(selection)) {
  // Rows that are recomputed go last, into slots that the others leave free.
  Selection redone;
  if (rewrites_) {
    for (int64_t i = 0; i < selection.size(); ++i) {
      Selection& to =
          scorer.KeptServes(selection.rows[i], selection.grads[i]) ? selection_ : redone;
      to.rows.push_back(selection.rows[i]);
      to.grads.push_back(selection.grads[i]);
    }
  } else {
    selection_ = std::move(selection);
  }
  served_ = selection_.size();
  begin_ = CloseGaps(model_.backend, selection_, range, kept, rewrites_ ? Matrix() : early);
  early_rows_ = rewrites_ ? 0 : early.rows - begin_;
  selection_.rows.insert(selection_.rows.end(), redone.rows.begin(), redone.rows.end());
  selection_.grads.insert(selection_.grads.end(), redone.grads.begin(), redone.grads.end());
  m_ = kept.Rows(begin_, selection_.size());
}

const Factors& KeptGemms::factors() {
  if (!factors_) {
    factors_ = scorer_.Complete(selection_, m_, served_, redo_rows_);
    factors_->Restrict(0, m_.cols());
  }
  return *factors_;
}

void KeptGemms::HiddenSums(int64_t first, const Matrix& sums) {
  if (rewrites_) factors();
  MultiplyByWeight(model_, m_.Rows(first, sums.rows), sums);
}

void KeptGemms::PrepareHeadGradients(bool for_weight, bool for_adapter) {
  Backend& backend = model_.backend;
  const int64_t rows = selection_.size();
  // The common part of the rows' factors stays out, in fp32, so that equal ones cost no rounding.
  std::vector<float> scales = factors().weight;
  for (const float scale : scales) unit_ = MaxFinite(unit_, scale);
  if (unit_ == 0) unit_ = 1;
  for (float& scale : scales) scale /= unit_;
  if (!std::ranges::all_of(scales, [](float scale) { return scale == 1; }))
    scales_ = DeviceArray(backend, scales);
  factors().finish();
  // The rest goes onto the hidden states, which are far smaller than the matrix. Only fp16 lacks
  // the range for that, whereas its matrix has kHeadroom to spare.
  if (scales_.data() != nullptr && m_.first.dtype == DType::kF16) {
    m_.ForEachPart([&](const Matrix& part, int64_t /*first_col*/) {
      backend.Run(CombineRows{rows, part, nullptr, {part, nullptr, scales_.data()}});
    });
    scales_ = {};
  }
  hidden_.emplace(model_.Rows(selection_.rows));
  const auto scaled = [&](int64_t first_col, int64_t cols) {
    Scratch out(backend, m_.first.dtype, rows, cols);
    Term term = hidden_->From(0);
    term.source = term.source.Cols(first_col, cols);
    term.scales = scales_.data();
    backend.Run(CombineRows{rows, out, nullptr, term});
    return out;
  };
  const int64_t cols = model_.weight.cols;
  if (for_weight && scales_.data() != nullptr) scaled_hidden_ = scaled(0, cols);
  if (for_adapter) scaled_adapter_hidden_ = scaled(cols, model_.width() - cols);
}

void KeptGemms::HeadGradients(int64_t first_col, const Matrix& weight, const SmallSinks& small,
                              bool accumulate) {
  if (!weight && !small) return;
  const auto& [bias, adapter] = small;
  if (!hidden_) PrepareHeadGradients(static_cast<bool>(weight), static_cast<bool>(adapter));
  const Matrix& m = first_col == 0 ? m_.first : m_.second;
  if (adapter) {
    model_.backend.RunGemm({m, true, scaled_adapter_hidden_, false, adapter, unit_, accumulate});
  }
  const RowSum sum{m, m.rows, bias, scales_.data(), unit_, accumulate};
  if (weight) {
    const Matrix x = scaled_hidden_ ? Matrix(scaled_hidden_) : hidden_->Block(0, m.rows);
    if (bias && !model_.splits()) {
      return model_.backend.RunGemmAndSum(
          {m, true, model_.ForWeight(x), false, weight, unit_, accumulate}, sum);
    }
    model_.WeightGemm(m, x, static_cast<bool>(scaled_hidden_), weight, unit_, accumulate);
  }
  if (bias) model_.backend.SumRows(sum);
}

int64_t MultiplyKept(Scorer& scorer, Selection selection, RowRange range, const Matrix& kept,
                     int64_t block_rows, int64_t redo_rows, const Sinks& sinks, Scratch early,
                     const std::function<Matrix()>& late_weight) {
  const BoundModel& model = scorer.model();
  const ProfilerRange profiled(model.backend, "lossd gradient GEMMs");
  KeptGemms gemms(scorer, std::move(selection), range, kept, early, redo_rows);
  const int64_t rows = gemms.selection().size();
  const int64_t done = gemms.early_rows();
  if (done == 0) early = {};
  if (gemms.redone_rows() > 0) gemms.factors();  // which needs the room of the sums
  if (sinks.hidden) {
    const auto multiply = [&](int64_t first) {
      Scratch sums(model.backend, DType::kF32, std::min(block_rows, rows - first), model.width());
      gemms.HiddenSums(first, sums);
      return sums;
    };
    Scratch sums = done < rows ? multiply(done) : Scratch();
    HiddenWriter writer(model, gemms.factors());
    writer.Bind(gemms.selection(), sinks);
    if (done > 0) writer.Write(0, early.Rows(gemms.begin(), done));
    early = {};
    for (int64_t first = done; first < rows; first += block_rows) {
      writer.Write(first, sums ? std::exchange(sums, {}) : multiply(first));
    }
  }
  gemms.HeadGradients(0, late_weight ? late_weight() : sinks.weight, sinks.small, sinks.accumulate);
  return gemms.redone_rows();
}

}  // namespace lossd
