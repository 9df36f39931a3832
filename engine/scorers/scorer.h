// Scores rows and forms the gradient of their logits. The plans are written against this.
#pragma once

#include <functional>

#include "engine/planner/problem.h"
#include "engine/scorers/bound_model.h"

namespace lossd {

// Rows that have a gradient, in the order of a matrix's rows.
struct Selection {
  std::vector<int32_t> rows;
  std::vector<RowGrad> grads;

  int64_t size() const { return std::ssize(rows); }
};

// How a stored matrix M gives the gradient G of the raw logits, row by row. The target's entry is
// the largest of its row, so it is the one that is kept free of rounding.
struct Factors {
  // G = hidden * M, plus `residual` at the target's column.
  std::vector<float> hidden;
  // G = weight * M, once `finish` has run. A row's other entries absorb the target's rounding.
  std::vector<float> weight;
  std::vector<float> residual = {};  // empty if there is none
  std::vector<int32_t> targets = {};
  std::function<void()> finish = [] {};

  // For an M that has only these columns: drops the residuals of targets outside them.
  void Restrict(int64_t first_col, int64_t end_col) {
    for (int32_t& target : targets) target = target >= first_col && target < end_col ? target : -1;
  }
};

// Makes any tile of M. All of `factors.weight` are equal.
struct Tiles {
  Factors factors;
  // `x` holds the hidden states of the selection's rows from `first_row` on.
  std::function<void(int64_t first_row, const Matrix& x, int64_t first_col, const Matrix& out)>
      fill;
};

// The entries of G that are not zero, in this rank's columns, row after row of a selection.
struct GradientEntries {
  GradientEntries(Backend& backend, std::vector<int32_t> row_starts)
      : starts(std::move(row_starts)),
        device_starts(backend, starts),
        rows(backend, starts.back()),
        columns(backend, starts.back()),
        values(backend, starts.back()) {}

  std::vector<int32_t> starts;  // [selection + 1]
  DeviceArray<int32_t> device_starts;
  DeviceArray<int32_t> rows;
  DeviceArray<int32_t> columns;
  DeviceArray<float> values;
};

// Lives for one call, and writes to and reads from the step's Scores.
class Scorer {
 public:
  virtual ~Scorer() = default;

  virtual const BoundModel& model() const = 0;
  virtual ScorerCosts costs() const = 0;
  virtual const char* kernels() const = 0;

  // Enqueues the scoring of `block_rows` at a time, which fills `kept` unless it is absent.
  // The results belong in the step's Scores.
  [[nodiscard]] virtual Pending Score(RowRange rows, const Kept& kept, int64_t block_rows) = 0;

  // Of the rows that Score was last given, on the device. Null unless they are a softmax's.
  virtual RowStats* latest_stats() const { return nullptr; }

  // Takes the upstream gradients of the outputs from the scorer, and sets RowGrad::scores of each
  // row that has one. Waits.
  virtual void AddUpstream(const TensorMap& /*upstream*/, std::span<RowGrad> /*grads*/) {}

  // True only if a row's hidden state is known to be finite, so that a factor of 0 removes it.
  virtual bool IsFinite(int32_t row) const = 0;

  // Whether what Score keeps of a row gives its gradient accurately.
  virtual bool KeptServes(int32_t row, const RowGrad& grad) const = 0;
  // Whether Complete must rewrite the kept matrix, which otherwise is M already.
  virtual bool Rewrites(const Selection& selection) const = 0;
  // `kept` has the selection's rows. The kept values serve the first `served` of them, and the
  // others are recomputed, `block_rows` at a time.
  virtual Factors Complete(const Selection& selection, const Kept& kept, int64_t served,
                           int64_t block_rows) = 0;
  // Those of the hidden gradient alone, for the kept matrix as Score left it. Nothing if some row's
  // gradient is no multiple of it.
  virtual std::optional<Factors> HiddenFactors(const Selection& selection) const = 0;

  // Valid while the scorer lives.
  virtual Tiles Recompute(const Selection& selection) = 0;

  // G itself, if each row's is zero outside its support. Its `rows` are those of the hidden states.
  virtual std::optional<GradientEntries> AsEntries(const Selection& /*selection*/) {
    return std::nullopt;
  }
};

// What the scorer of sets of tokens leaves on the device for Backward.
struct SetState;

struct ScorerInputs {
  const Loss& loss;
  const Task& task;
  const TensorMap& tensors;
  Backend& backend;
  const EngineContext& context;
  GemmSettings settings;
  Scores& scores;
  const TensorMap& outputs;  // in Forward: those from the scorer, on the device and zero
  std::shared_ptr<SetState>& set_state;
  bool forward;  // only then does a reference need its tensors
  bool for_gradients;
};

std::unique_ptr<Scorer> MakeSoftmaxScorer(const ScorerInputs& inputs);
std::unique_ptr<Scorer> MakeSetScorer(const ScorerInputs& inputs);
std::unique_ptr<Scorer> MakeDistilScorer(const ScorerInputs& inputs);

// Of one of a softmax task's rows. The target counts from the start of the model's slice.
Coefficients CoefficientsFor(const Task& task, const Scores& scores, const BoundModel& model,
                             int32_t row, const RowGrad& grad);

inline Matrix LogpColumn(RowStats* stats, int64_t rows) {
  static_assert(offsetof(RowStats, logp) == 0);
  return {stats, DType::kF32, rows, 1, sizeof(RowStats) / sizeof(float)};
}

// The power of two that brings `largest` to at most kHeadroom. Dividing by it is exact.
inline float UnitFor(float largest) {
  int exponent = 0;
  std::frexp(largest, &exponent);
  return std::ldexp(1 / kHeadroom, std::max(exponent, -100));
}

// A non-finite row must spoil only its own results, not the scale of the others.
inline float MaxFinite(float so_far, float value) {
  return std::isfinite(value) ? std::max(so_far, std::fabs(value)) : so_far;
}

}  // namespace lossd
