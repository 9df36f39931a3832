// A loss is a formula over per-row statistics, in double precision on the host.
#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/rows/distil.h"
#include "kernels/rows/pairwise.h"
#include "lossd/tensor.h"

namespace lossd {

namespace v1 {
class Training;
}

// Hidden states and a head, by the names of their inputs. A loss on given matrices has no head.
struct Model {
  std::string hidden;
  std::string weight = {};
  std::string bias = {};  // empty if there is none
  int64_t vocab = 0;
  Transform transform = {};
  std::string adapter = {};  // empty if there is none

  // The input that goes with packed hidden states when Task::logit_sums is set.
  std::string sums() const { return hidden + "_sums"; }
};

// One of a loss's outputs, as it is declared before any row is scored.
struct Output {
  Shape shape = {};
  DType dtype = DType::kF32;
  bool differentiable = false;
  // It has a vector at each position, which is too much for the host. The scorer writes it, and
  // reads its upstream gradient, on the device.
  bool from_scorer = false;
};

// The ids that a softmax task's rows have beside their targets. losses/sets.h fills this in.
struct TokenSets {
  // Inputs, shaped like the positions with one more dimension. Empty if absent.
  std::string score_ids;
  std::string support_ids;
  std::string target_ids;  // for errors
  int64_t scores = 0;      // K, the score ids of a row
  int64_t tops = 0;        // how many of its likeliest ids are found

  // Outputs from the scorer. Without the first, the formula gets Scores::score_logp.
  std::string score_output;
  std::string top_ids_output;
  std::string top_logp_output;

  bool given() const { return !score_ids.empty() || !support_ids.empty(); }
  bool any() const { return given() || tops > 0; }
};

// What the engine must compute for a loss.
struct Task {
  enum class Kind {
    kSoftmax,   // RowStats of `model`, and logp of the reference `other` if there is one
    kDistil,    // DistilStats of `model` against the teacher `other`, a head or probabilities
    kLogits,    // RowStats of the logits `model.hidden`, and their total variation from `other`'s
    kPairwise,  // row sums of the terms of `model.hidden` and `other->hidden`
  };
  Kind kind = Kind::kSoftmax;
  Model model;
  std::optional<Model> other;

  // The hidden states' shape without its last dimension. A position is a flat index into it.
  Shape shape;
  // For a loss over sequences: the position at which each begins, and then the number of positions.
  std::vector<int64_t> sequence_offsets;
  // One entry for each row to score. A position with several targets has as many rows, side by
  // side.
  std::vector<int32_t> positions;
  std::vector<int32_t> targets;
  // Where each group of rows ends whose row gradients depend on each other. Empty if none do.
  std::vector<int64_t> group_ends;

  // All that Loss::Outputs returns.
  std::map<std::string, Output> outputs = {{"loss", {.differentiable = true}}};

  // Set for an output with a value at each position that trainers nearly always average. A plan may
  // bet that all its rows get the same upstream gradient.
  std::string averaged_output = {};
  std::string logp_output = {};  // set if the only output is each position's logp, or 0
  bool all_stats = false;        // Scores::stats is read
  bool extras = false;           // RowStats::argmax() and logit_sum are read
  bool smooths = false;          // RowGrad::logit_sum is used
  bool logit_sums = false;       // Scores::product_sums and bias_sum are read
  std::vector<float> class_weights;
  std::vector<float> temperatures;  // by row, on top of the models' own; or empty
  TokenSets sets;
  Distillation distillation;
  Pairwise pairwise{};

  int64_t rows() const { return static_cast<int64_t>(positions.size()); }
  int64_t sequences() const { return std::ssize(sequence_offsets) - 1; }
  int64_t SequenceOf(int32_t position) const;
  // Whether the row is a further target of the position before it.
  bool RepeatsPosition(int64_t row) const {
    return row > 0 && positions[row] == positions[row - 1];
  }
  // Whether the loss is one number.
  bool reduced() const { return outputs.contains("loss") && outputs.at("loss").shape.empty(); }
  // Declares fp32 outputs without a gradient.
  void AddOutputs(std::initializer_list<const char*> names, const Shape& of = {}) {
    for (const char* name : names) outputs[name] = {of};
  }
  std::vector<const Model*> models() const {
    return other ? std::vector{&model, &*other} : std::vector{&model};
  }
  // In ascending order, each once.
  std::vector<int32_t> LivePositions() const;
};

// Task::sequence_offsets of a padded batch.
std::vector<int64_t> EvenOffsets(int64_t sequences, int64_t length);

// A value that makes a step a bad one.
struct BadValue {
  int64_t row;           // -1 if no one row is at fault
  const char* quantity;  // a literal
  double value;
  bool outlier = false;  // an extreme importance ratio; otherwise the value is not finite
};

// What the engine found, by row.
struct Scores {
  std::vector<float> logp;
  std::vector<float> reference_logp;
  std::vector<RowStats> stats;  // for a formula, only with Task::all_stats
  std::vector<DistilStats> distil;
  std::vector<float> sums;
  // With score ids. The first is [rows, K], with 0 at padding.
  std::vector<float> score_logp;
  std::vector<float> rest_logp;

  // With Task::logit_sums: each sequence's sum of its T * V products, masked positions included,
  // and the sum of the bias.
  std::vector<float> product_sums;
  float bias_sum = 0;

  // Set by Inspect, perhaps on a GPU's stream. Whoever has not waited for the scores may read `bad`
  // once `inspected` is true.
  std::optional<BadValue> bad;
  std::atomic<bool> inspected = false;

  // Set if the formula threw on a GPU's stream, after Forward had returned.
  std::exception_ptr failure;

  // For whoever has waited for the scores.
  void RethrowFailure() const {
    if (failure) std::rethrow_exception(failure);
  }
};

struct RowRange {
  int64_t begin;
  int64_t end;
  int64_t size() const { return end - begin; }
};

class Loss {
 public:
  virtual ~Loss() = default;

  const Task& task() const { return task_; }

  // Host tensors, as declared in Task::outputs, but for those from the scorer. Called once all
  // scores are ready.
  virtual TensorMap Outputs(const Scores& scores) const = 0;

  // Sets row gradients[row], which starts as zeros, to the derivative of `output` for each row in
  // `rows`: of the scalar, or of the element at the row's position. `rows` holds whole groups, and
  // only their scores are ready. For kLogits and kPairwise no score is.
  virtual void Differentiate(const std::string& output, RowRange rows, const Scores& scores,
                             std::span<RowGrad> grads) const = 0;

  // For a formula that reads Scores::score_logp. Sets `grads`, which start as zeros, to the vector
  // that the row's RowGrad::scores multiplies: the derivative with respect to each of the K.
  virtual void DifferentiateScores(int64_t /*row*/, const Scores& /*scores*/,
                                   std::span<float> /*grads*/) const {}

  // The step as a run's dashboards see it, once all scores are ready. By default: the tokens, the
  // output `loss` and the entropy. A loss that the trainer finishes gives no tokens and no means,
  // because the trainer reports them and the step must count once.
  virtual v1::Training Observe(const Scores& scores) const;

  // The row to blame, if any, once all scores are ready. By default the first whose score is not
  // finite. It runs in every step while a GPU waits, so it should only compare.
  virtual std::optional<BadValue> FindBadValue(const Scores& scores) const;

 protected:
  // The default, with `loss` in place of the output. A sum is given as its mean, so that steps of
  // any size can be averaged.
  v1::Training ObserveWith(double loss, const Scores& scores) const;

  // With Task::logit_sums: the sum of all logits of a sequence, masked positions included.
  double LogitSum(const Scores& scores, int64_t sequence) const;

  // A tensor shaped like the positions: value(row) at each row's position, `fill` elsewhere.
  // T is the stored form of `dtype`.
  template <class T = float, class Value>
  Tensor PerPosition(Value value, DType dtype = DType::kF32, T fill = 0) const {
    Tensor tensor = HostTensor(dtype, task_.shape);
    const std::span<T> values = tensor.values<T>();
    if (fill != 0) std::fill(values.begin(), values.end(), fill);
    for (int64_t row = 0; row < task_.rows(); ++row) values[task_.positions[row]] = value(row);
    return tensor;
  }

  template <class Value>
  double SumOverRows(Value value) const {
    double sum = 0;
    for (int64_t row = 0; row < task_.rows(); ++row) sum += value(row);
    return sum;
  }

  Task task_;
};

// A count used as a divisor.
inline double AtLeastOne(double count) { return count < 1 ? 1 : count; }

}  // namespace lossd
