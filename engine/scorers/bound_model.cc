#include "engine/scorers/bound_model.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/lookup.h"
#include "kernels/rows/refine.h"
#include "kernels/split_gemm.h"

namespace lossd {
namespace {

std::vector<int32_t> SourceRows(const Task& task, bool packed) {
  if (!packed) return task.positions;
  const std::vector<int32_t> live = task.LivePositions();
  std::vector<int32_t> rows(task.rows());
  std::transform(task.positions.begin(), task.positions.end(), rows.begin(), [&](int32_t position) {
    return std::lower_bound(live.begin(), live.end(), position) - live.begin();
  });
  return rows;
}

CastMatrix CastOf(Backend& backend, const Matrix& weight, DType dtype, double share) {
  const int64_t tile = backend.profile().tile;
  const auto rows = static_cast<int64_t>(weight.rows * share);
  if (share >= 1) return {backend, weight, dtype, weight.rows};
  // A slice's columns of the logits must begin on a whole pack.
  return {backend, weight, dtype,
          rows > tile ? rows / tile * tile : std::max<int64_t>(rows / kPack, 1) * kPack};
}

}  // namespace

RowView::RowView(Backend& backend, const Matrix& source, const std::vector<int32_t>& rows,
                 AwaitRows await)
    : backend_(backend), await_(std::move(await)), source_(source) {
  if (await_) awaited_ = rows;
  const auto is_gap = [](int32_t a, int32_t b) { return b != a + 1; };
  if (std::adjacent_find(rows.begin(), rows.end(), is_gap) != rows.end()) {
    index_ = DeviceArray(backend, rows);
  } else if (!rows.empty()) {
    source_ = source.Rows(rows.front(), std::ssize(rows));
  }
}

void RowView::Await(int64_t first, int64_t count) const {
  if (!await_ || count <= 0) return;
  await_(*std::max_element(awaited_.begin() + first, awaited_.begin() + first + count) + 1);
}

Term RowView::From(int64_t first) const {
  Await(first, std::ssize(awaited_) - first);
  return TermFrom(first);
}

Term RowView::TermFrom(int64_t first) const {
  return in_place() ? Term{source_.Rows(first, source_.rows - first)}
                    : Term{source_, index_.from(first)};
}

Matrix RowView::Block(int64_t first, int64_t count) {
  Await(first, count);
  if (in_place()) return source_.Rows(first, count);
  if (first != gathered_first_ || count != gathered_.rows) {
    gathered_ = {};  // before the next is taken, so that there are never two
    gathered_ = Scratch(backend_, source_.dtype, count, source_.cols);
    gathered_first_ = first;
    backend_.Run(CombineRows{count, gathered_, nullptr, TermFrom(first)});
  }
  return gathered_;
}

BoundModel::BoundModel(const Model& model, const Task& task, const TensorMap& inputs, Backend& on,
                       const GemmSettings& settings, const EngineContext& context)
    : backend(on),
      communicator(context.communicator),
      weight(CastOf(on, MatrixOf(OnBackend(inputs, model.weight, on)),
                    OnBackend(inputs, model.hidden, on).dtype, settings.cast_share)),
      source_rows(SourceRows(task, inputs.at(model.hidden).packed_rows.has_value())),
      hidden_(MatrixOf(OnBackend(inputs, model.hidden, on))),
      temperatures_(task.temperatures),
      split_bytes_(weight.dtype == DType::kF32 ? settings.split_bytes : 0),
      class_weights_(on, task.class_weights) {
  if (context.await) {
    await_ = [&context, name = model.hidden, each = hidden_.cols * SizeOf(hidden_.dtype)](
                 int64_t rows) { context.await(name, rows * each); };
  }
  const NamedHead* head = inputs.at(model.weight).head.get();
  const int64_t first = inputs.at(model.weight).held().first;
  const bool own_bias = head != nullptr && head->bias;
  if (own_bias || !model.bias.empty()) {
    whole_bias = MatrixOf(own_bias ? *head->bias : OnBackend(inputs, model.bias, backend));
    bias_ = Scratch(backend, DType::kF32, 1, weight.rows);
    CopyRows(backend, bias_, whole_bias.Cols(first, weight.rows));
  }
  options = {bias_, model.transform, AsRow(class_weights_, model.vocab).Cols(first, weight.rows),
             task.extras};
  options.first_token = first;
  if (!model.adapter.empty()) {
    options.adapter = MatrixOf(OnBackend(inputs, model.adapter, backend)).Rows(first, weight.rows);
    if (!options.adapter.InWholePacksOf(weight.dtype)) {
      adapter_ = Scratch(backend, weight.dtype, weight.rows, options.adapter.cols);
      CopyRows(backend, adapter_, options.adapter);
      options.adapter = adapter_;
    }
  }
  if (backend.Truncates(weight.dtype)) options.track_from = RefineRows::TrackFrom(weight.cols);
  if (settings.kernels != v1::Execution::BLAS && backend.fused() != nullptr &&
      backend.fused()->Accepts(hidden_, weight)) {
    fused = backend.fused();
  }
  if (settings.kernels == v1::Execution::FUSED && fused == nullptr) {
    Refuse(
        "execution.kernels: got FUSED, which needs a Hopper GPU, a 16-bit type, 16-byte alignment "
        "and a hidden size that is a multiple of 8");
  }
}

DeviceArray<int32_t> BoundModel::ColumnsOf(std::span<const int32_t> tokens) const {
  if (communicator == nullptr) return {backend, tokens};
  std::vector<int32_t> columns(tokens.size());
  std::transform(tokens.begin(), tokens.end(), columns.begin(),
                 [this](int32_t token) { return ColumnOf(token); });
  return {backend, columns};
}

RowView BoundModel::Rows(RowRange range) const {
  return {backend,
          hidden_,
          {source_rows.begin() + range.begin, source_rows.begin() + range.end},
          await_};
}

RowView BoundModel::Rows(std::span<const int32_t> rows) const {
  std::vector<int32_t> sources(rows.size());
  std::transform(rows.begin(), rows.end(), sources.begin(),
                 [this](int32_t row) { return source_rows[row]; });
  return {backend, hidden_, sources, await_};
}

RowOptions BoundModel::OptionsOf(RowRange range) const {
  RowOptions own{options, {}};
  if (temperatures_.empty()) return own;
  own.owner = {backend, temperatures_.subspan(range.begin, range.size())};
  own.temperatures = own.owner.data();
  return own;
}

RowOptions BoundModel::OptionsOf(std::span<const int32_t> rows) const {
  RowOptions own{options, {}};
  if (temperatures_.empty()) return own;
  std::vector<float> chosen(rows.size());
  std::ranges::transform(rows, chosen.begin(), [this](int32_t row) { return temperatures_[row]; });
  own.owner = {backend, chosen};
  own.temperatures = own.owner.data();
  return own;
}

const Matrix& BoundModel::AllRows() const {
  if (await_) await_(hidden_.rows);
  return hidden_;
}

Scratch BoundModel::Products(const Matrix& x, int64_t first_col, int64_t cols,
                             const Matrix& room) const {
  cols = std::min(cols, weight.rows - first_col);
  Scratch products;
  if (room && room.dtype == DType::kF32 && room.cols == cols) {
    static_cast<Matrix&>(products) = room;
  } else {
    products = Scratch(backend, DType::kF32, x.rows, cols);
  }
  weight.ForEachSlice(first_col, cols, [&](const Matrix& slice, int64_t col) {
    const Gemm gemm{ForWeight(x), false, slice, true, products.Cols(col, slice.rows)};
    if (!splits()) return backend.RunGemm(gemm);
    // An exponential magnifies a logit's error, so these get all 24 bits.
    RunSplitGemm(backend, gemm, {3, HiddenIsBf16(), WeightIsBf16(), split_bytes_});
  });
  if (options.adapter && cols > 0) {
    backend.RunGemm(
        {ForAdapter(x), false, options.adapter.Rows(first_col, cols), true, products, 1, true});
  }
  return products;
}

void BoundModel::HiddenGemm(const Matrix& m, int64_t first_col, const Matrix& out, float scale,
                            bool accumulate) const {
  weight.ForEachSlice(first_col, m.cols, [&](const Matrix& slice, int64_t col) {
    const Gemm gemm{m.Cols(col, slice.rows), false, slice, false, ForWeight(out), scale,
                    accumulate || col > 0};
    if (!splits()) return backend.RunGemm(gemm);
    RunSplitGemm(backend, gemm, {2, false, WeightIsBf16(), split_bytes_});
  });
  if (!options.adapter) return;
  backend.RunGemm({m, false, options.adapter.Rows(first_col, m.cols), false, ForAdapter(out), scale,
                   accumulate});
}

void BoundModel::WeightGemm(const Matrix& m, const Matrix& x, bool scaled, const Matrix& out,
                            float scale, bool accumulate) const {
  const Gemm gemm{m, true, ForWeight(x), false, out, scale, accumulate};
  if (!splits()) return backend.RunGemm(gemm);
  RunSplitGemm(backend, gemm, {2, false, !scaled && HiddenIsBf16(), split_bytes_});
}

// A trainer that keeps only its head in fp32 hands over hidden states that are bf16 values.
bool BoundModel::HiddenIsBf16() const {
  if (!hidden_is_bf16_) hidden_is_bf16_ = !await_ && HoldsBf16(backend, ForWeight(hidden_));
  return *hidden_is_bf16_;
}

bool BoundModel::WeightIsBf16() const {
  if (!weight_is_bf16_) {
    weight_is_bf16_ =
        weight.casts() ? weight.stored.dtype == DType::kBF16 : HoldsBf16(backend, weight.stored);
  }
  return *weight_is_bf16_;
}

Matrix AsRow(const DeviceArray<float>& values, int64_t size) {
  return values.data() != nullptr ? Matrix{values.data(), DType::kF32, 1, size, size} : Matrix{};
}

}  // namespace lossd
