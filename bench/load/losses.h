// For each loss: how to ask for it, and what the answer must be.
#pragma once

#include "bench/load/reference.h"
#include "lossd/calls.h"

namespace lossd::load {

// A batch's inputs. The per-position ones are shaped as the loss wants them.
struct Given {
  calls::ModelInputs model;  // for a loss without a head, `hidden` is the matrix
  calls::ModelInputs other;
  Tensor ids;
  Tensor mask;
  Tensor labels;      // the ids, and -100 where masked
  Tensor advantages;  // [B]
  Tensor chosen;      // [B]
  Tensor old_logp;
  Tensor reference_logp;
  calls::TeacherTopK top;  // of the other model, if the loss takes them
};

struct LossCase {
  // What a loss without a head is given in place of hidden states.
  enum class Matrix { kNone, kLogits, kLogProbs, kProbs };
  enum class Rows { kFlat, kSequences, kPairs, kUnmasked };
  // What a loss with a head is given of the other model.
  enum class Other { kModel, kProbs, kTopK };

  const char* name;
  Rows rows;
  Matrix matrix;
  bool has_other;  // a reference, a teacher or a second matrix
  Request (*request)(const Given&);
  Formula formula;
  Comparison comparison = nullptr;
  Other other = Other::kModel;

  bool has_head() const { return matrix == Matrix::kNone; }
};

// Refuses an unknown name.
const LossCase& FindLoss(const std::string& name);

}  // namespace lossd::load
