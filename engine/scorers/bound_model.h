// A Model joined to one call's tensors.
#pragma once

#include "engine/context.h"
#include "engine/losses/loss.h"
#include "kernels/arrays.h"
#include "kernels/fused.h"
#include "kernels/rows/combine.h"

namespace lossd {

// Chosen rows of a matrix, read in blocks. Consecutive ones are used where they lie.
class RowView {
 public:
  // Returns once so many of the source's first rows are in place. Null if all are.
  using AwaitRows = std::function<void(int64_t)>;

  RowView(Backend& backend, const Matrix& source, const std::vector<int32_t>& rows,
          AwaitRows await);

  bool in_place() const { return index_.data() == nullptr; }
  // For CombineRows: the chosen rows from `first` on.
  Term From(int64_t first) const;
  // Valid until the next call.
  Matrix Block(int64_t first, int64_t count);
  // Frees the last block.
  void Release() { gathered_ = {}; }

 private:
  void Await(int64_t first, int64_t count) const;
  Term TermFrom(int64_t first) const;

  Backend& backend_;
  AwaitRows await_;
  std::vector<int32_t> awaited_;  // the chosen rows, if there is `await_`
  Matrix source_;
  DeviceArray<int32_t> index_;
  Scratch gathered_;
  int64_t gathered_first_ = -1;
};

// How a pass's GEMMs are run. The planner's Reserve has set the memory aside.
struct GemmSettings {
  v1::Execution::Kernels kernels;
  double cast_share;    // of a weight's rows that may be held in the compute type at a time
  int64_t split_bytes;  // for fp32 on tensor cores; 0 to leave it to the BLAS
};

// LogitOptions for chosen rows, with the memory of their temperatures.
struct RowOptions : LogitOptions {
  DeviceArray<float> owner;
};

// Lives for one pass. The compute type is that of the hidden states.
class BoundModel {
 public:
  BoundModel(const Model& model, const Task& task, const TensorMap& inputs, Backend& backend,
             const GemmSettings& settings, const EngineContext& context);

  // The hidden states of some of the task's rows.
  RowView Rows(RowRange range) const;
  RowView Rows(std::span<const int32_t> rows) const;

  // Their options.
  RowOptions OptionsOf(RowRange range) const;
  RowOptions OptionsOf(std::span<const int32_t> rows) const;

  // Once they have all arrived.
  const Matrix& AllRows() const;

  // What forms the logits.
  const char* kernels() const { return fused != nullptr ? fused->name() : backend.name(); }

  // The columns of the hidden states: the weight's, and then the adapter's.
  int64_t width() const { return hidden_.cols; }
  // Those two parts of a matrix with as many columns. The second is absent without an adapter.
  Matrix ForWeight(const Matrix& x) const { return x.Cols(0, weight.cols); }
  Matrix ForAdapter(const Matrix& x) const {
    return options.adapter ? x.Cols(weight.cols, options.adapter.cols) : Matrix();
  }

  // A gathered row's bytes.
  int64_t row_bytes() const { return Scratch::Bytes(hidden_.dtype, 1, hidden_.cols); }

  // The fp32 products of `x` with the vocabulary from `first_col` on, as far as it goes. They are
  // written over `room` if that is fp32 and as wide.
  Scratch Products(const Matrix& x, int64_t first_col, int64_t cols, const Matrix& room = {}) const;

  // The two GEMMs that take `m`, the gradient of some rows' logits over the vocabulary from
  // `first_col` on. As in Gemm, the result is scaled, and with `accumulate` added to `out`.
  // out = m * weight, in fp32, with the adapter's columns too.
  void HiddenGemm(const Matrix& m, int64_t first_col, const Matrix& out, float scale = 1,
                  bool accumulate = false) const;
  // out = m^T * x, where `x` holds those rows' hidden states, perhaps `scaled` row by row.
  void WeightGemm(const Matrix& m, const Matrix& x, bool scaled, const Matrix& out, float scale,
                  bool accumulate) const;
  // Whether those run as several bf16 GEMMs.
  bool splits() const { return split_bytes_ > 0; }

  // A token's row of `weight`, or -1 if another rank has it.
  int32_t ColumnOf(int32_t token) const {
    const int32_t column = token - options.first_token;
    return column >= 0 && column < weight.rows ? column : -1;
  }
  DeviceArray<int32_t> ColumnsOf(std::span<const int32_t> tokens) const;

  Backend& backend;
  Communicator* communicator;  // null unless sharded
  CastMatrix weight;           // then this rank's slice
  Matrix whole_bias;           // [1, V] over all ranks, or absent
  LogitOptions options;        // without what differs by row
  FusedKernels* fused = nullptr;
  std::vector<int32_t> source_rows;  // by task row: the row of `hidden`

 private:
  // Each of these looks once, and waits.
  bool HiddenIsBf16() const;
  bool WeightIsBf16() const;

  Matrix hidden_;
  std::span<const float> temperatures_;
  int64_t split_bytes_;
  mutable std::optional<bool> hidden_is_bf16_;
  mutable std::optional<bool> weight_is_bf16_;
  RowView::AwaitRows await_;
  Scratch bias_;
  Scratch adapter_;  // a copy, unless the input suits the GEMMs as it is
  DeviceArray<float> class_weights_;
};

// [1, size], or absent if there are none.
Matrix AsRow(const DeviceArray<float>& values, int64_t size);

}  // namespace lossd
