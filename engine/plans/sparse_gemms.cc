#include "engine/plans/sparse_gemms.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/plans/estimates.h"

namespace lossd {

SparseGemms::SparseGemms(const Scorer& scorer, const Task& task, const Scores& scores,
                         const Sample& sample, const Selection& selection, bool for_export)
    : model_(scorer.model()),
      backend_(model_.backend),
      task_(task),
      scores_(scores),
      sample_(sample),
      selection_(selection),
      moments_(backend_, 1) {
  backend_.Zero(moments_.data(), sizeof(Moments));
  std::vector<PickedRow> rows;
  rows.reserve(selection.size());
  float largest = 0;
  for (int64_t i = 0; i < selection.size(); ++i) {
    const int32_t at = selection.rows[i];
    const PickedRow& row = rows.emplace_back(Picked(at, sample.rows[at], selection.grads[i]));
    largest = MaxFinite(MaxFinite(largest, row.k.entry),
                        (std::fabs(row.k.a) + std::fabs(row.k.b)) * row.size);
  }
  unit_ = UnitFor(largest) * kHeadroom;
  weighed_ = Weigh(std::move(rows), 1, for_export, &moments_.data()->all);
  counts_ = {weighed_.entries.count};
  if (model_.communicator != nullptr) counts_ = FromAll(model_, DeviceArray(backend_, counts_));
  all_entries_ = std::reduce(counts_.begin(), counts_.end());
}

PickedRow SparseGemms::Picked(int32_t row, const Sample::Line& line, const RowGrad& grad) const {
  const RowStats& stats = scores_.stats[row];
  return {line.picks,
          line.count,
          model_.source_rows[row],
          0,
          ThresholdOf(stats, sample_.threshold) / stats.top_prob,
          CoefficientsFor(task_, scores_, model_, row, grad)};
}

SparseGemms::Weighed SparseGemms::Weigh(std::vector<PickedRow> rows, int64_t per_line,
                                        bool with_tokens, Variances* variances) const {
  std::vector<int32_t> starts;
  int32_t count = 0;
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (i % per_line == 0) starts.push_back(count);
    rows[i].first = std::exchange(count, count + rows[i].entries());
  }
  starts.push_back(count);
  Weighed out{{backend_, starts},
              {backend_, count},
              {backend_, count},
              with_tokens ? DeviceArray<int32_t>(backend_, count) : DeviceArray<int32_t>(),
              {backend_, count},
              {},
              {}};
  out.entries = {count, out.rows.data(), out.columns.data(), out.values.data()};
  out.lines = {std::ssize(starts) - 1, count, out.starts.data(), out.columns.data(),
               out.values.data()};
  const DeviceArray on_device(backend_, rows);
  backend_.Run(WeighPicks{std::ssize(rows), on_device.data(), model_.AllRows(),
                          model_.weight.Whole(), model_.options, out.entries, out.tokens.data(),
                          unit_, variances});
  return out;
}

void SparseGemms::Multiply(const Sinks& sinks, bool exported) {
  if (sinks.hidden) {
    if (selection_.size() < sinks.hidden.rows) Clear(backend_, sinks.hidden);
    const DeviceArray rows(backend_, sinks.HiddenRowsOf(selection_));
    backend_.Run(SparseProduct{weighed_.lines, model_.weight.Whole(), sinks.hidden, rows.data()});
    if (sinks.on_final) sinks.on_final(sinks.hidden.rows);
  }
  if (sinks.weight || sinks.small.bias || exported) {
    const Columns columns(backend_, weighed_.entries, model_.weight.rows);
    Moments* moments = moments_.data();
    if (sinks.weight || exported) {
      backend_.Run(
          SparseProduct{columns, model_.AllRows(), sinks.weight, nullptr, &moments->weight, unit_});
    }
    if (sinks.small.bias) SumLines(backend_, columns, sinks.small.bias, &moments->bias, unit_);
  }
  if (sinks.hidden) CompareTwins();
}

// A row's entries are drawn together, and what the rows of a real head have in common cancels. So
// the entries' variances tell the hidden gradient's only up to a factor, which is measured here.
void SparseGemms::CompareTwins() const {
  const int64_t count = std::ssize(sample_.twins);
  std::vector<PickedRow> rows;
  for (int32_t row = 0; row < count; ++row) {
    if (!std::isfinite(scores_.stats[row].logp)) continue;  // It may be masked padding.
    const RowGrad& grad = selection_.grads[row * selection_.size() / count];
    RowGrad opposite;
    opposite.AddScaled(grad, -1);
    rows.push_back(Picked(row, sample_.rows[row], grad));
    rows.push_back(Picked(row, sample_.twins[row], opposite));
  }
  if (rows.empty()) return;
  const Weighed pairs = Weigh(std::move(rows), 2, false, &moments_.data()->twins);
  backend_.Run(SparseProduct{
      pairs.lines, model_.weight.Whole(), {}, nullptr, &moments_.data()->between_twins, unit_});
}

void SparseGemms::Export(const std::string& weight, TensorMap& gradients) const {
  const auto add = [&](const std::string& name, DType dtype, const Buffer& own) {
    Tensor& tensor = gradients[name] = {dtype, {all_entries_}, own->data(), backend_.device(), own};
    if (model_.communicator == nullptr) return;
    const int64_t most = 4 * std::ranges::max(counts_);
    const Buffer padded = backend_.Allocate(most);
    backend_.Copy(padded->data(), own->data(), 4 * weighed_.entries.count);
    const Buffer all = model_.communicator->Gather(backend_, padded, most);
    tensor = Allocated(backend_, tensor);
    auto* to = static_cast<char*>(tensor.data);
    for (int64_t rank = 0; rank < std::ssize(counts_); to += 4 * counts_[rank++]) {
      backend_.Copy(to, static_cast<char*>(all->data()) + rank * most, 4 * counts_[rank]);
    }
  };
  const EntryNames names(weight);
  add(names.rows, DType::kI32, weighed_.rows.buffer());
  add(names.tokens, DType::kI32, weighed_.tokens.buffer());
  add(names.values, DType::kF32, weighed_.values.buffer());
}

v1::SamplingReport SparseGemms::Estimate(const Matrix& hidden) const {
  backend_.Run(AddSquare{hidden, unit_, &moments_.data()->hidden});
  std::vector<Moments> ranks = FromAll(model_, moments_);
  if (ranks.front().hidden != 0 && std::ranges::any_of(ranks, &Moments::unmeasured)) {
    // The factor if nothing cancelled.
    const float root = std::sqrt(static_cast<float>(model_.weight.rows));
    backend_.Run(AddSquare{model_.weight.Whole(), root, &moments_.data()->head_row});
    ranks = FromAll(model_, moments_);
  }
  Moments sum;
  double of_hidden = 0;
  for (const Moments& each : ranks) {
    const double factor =
        each.twins.plain != 0 ? each.between_twins / each.twins.plain : each.head_row;
    of_hidden += each.all.plain * factor;
    sum.all.plain += each.all.plain;
    sum.all.by_hidden += each.all.by_hidden;
    sum.weight += each.weight;
    sum.bias += each.bias;
  }
  double worst = 0;
  for (const double variance : {RelativeVariance(of_hidden, ranks.front().hidden),
                                RelativeVariance(sum.all.by_hidden, sum.weight),
                                RelativeVariance(sum.all.plain, sum.bias)}) {
    if (std::isnan(variance) || variance > worst) worst = variance;
  }
  v1::SamplingReport report;
  report.set_entries_per_row(static_cast<double>(all_entries_) / selection_.size());
  // In fp32, which hides the order in which threads added to the sums.
  report.set_relative_error(
      static_cast<float>(std::hypot(std::sqrt(worst), RoundingOf(model_.weight.dtype))));
  return report;
}

}  // namespace lossd
