#include "engine/plans/kept_gemms.h"

#include <algorithm>
#include <utility>

namespace lossd {
namespace {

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

}  // namespace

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

}  // namespace lossd
