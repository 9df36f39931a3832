// What the reply to a batch must hold, and the check of a reply against it.
#pragma once

#include <optional>

#include "bench/load/losses.h"
#include "kernels/backend.h"

namespace lossd::load {

// A loss's view of each kind of row, under one version of the head.
class RowTable {
 public:
  // `other` is null if the loss has none. The models must outlive this.
  RowTable(const LossCase& loss, const Model& model, const Model* other, DType dtype);

  struct Row {
    Vector input;        // the hidden state, or the row of the given matrix
    Vector other_input;  // the same, of the other model
    Vector logp;         // [V]
    Vector other_logp;
    Vector top_ids;  // the other model's, if the loss takes them
    Vector top_logp;
    Compared compared;
    // Carried back to the input: the probabilities, and the comparison's slope.
    Vector mean_back;
    Vector slope_back;
  };

  const LossCase& loss() const { return loss_; }
  const Model& model() const { return model_; }
  const Row& operator[](int kind) const { return rows_[kind]; }

 private:
  const LossCase& loss_;
  const Model& model_;
  std::vector<Row> rows_;
};

// Each gradient is null if it was not asked for.
struct Reply {
  const TensorMap& outputs;
  const Tensor* hidden_gradient;
  const Tensor* weight_gradient;
};

// The outputs in full, and a sample of each gradient's rows.
class Expected {
 public:
  // `scale` is the upstream gradient of a reduced loss.
  Expected(const RowTable& table, Tokens tokens, double scale, uint64_t seed);

  // What is wrong with the reply, if anything. Waits for the backend.
  std::optional<std::string> Fault(const Reply& reply, Backend& backend) const;

 private:
  using Sample = std::map<int64_t, Vector>;  // by row

  std::map<std::string, Vector> outputs_;
  Sample hidden_;
  Sample weight_;
  int64_t positions_;
  int64_t vocab_;
};

}  // namespace lossd::load
