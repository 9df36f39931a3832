#include "engine/scorers/bound_model.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/lookup.h"
#include "kernels/rows/refine.h"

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
                       v1::Execution::Kernels kernels, const EngineContext& context)
    : backend(on),
      communicator(context.communicator),
      weight(MatrixOf(OnBackend(inputs, model.weight, on))),
      source_rows(SourceRows(task, inputs.at(model.hidden).packed_rows.has_value())),
      hidden_(MatrixOf(OnBackend(inputs, model.hidden, on))),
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
  if (backend.Truncates(weight.dtype)) options.track_from = RefineRows::TrackFrom(weight.cols);
  if (kernels != v1::Execution::BLAS && backend.fused() != nullptr &&
      backend.fused()->Accepts(hidden_, weight)) {
    fused = backend.fused();
  }
  if (kernels == v1::Execution::FUSED && fused == nullptr) {
    Refuse(
        "execution.kernels: got FUSED, which needs a Hopper GPU, bfloat16, 16-byte alignment "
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
  backend.RunGemm({x, false, weight.Rows(first_col, cols), true, products});
  return products;
}

Matrix AsRow(const DeviceArray<float>& values, int64_t size) {
  return values.data() != nullptr ? Matrix{values.data(), DType::kF32, 1, size, size} : Matrix{};
}

}  // namespace lossd
