// The shares of all ranks of a sequence group, as the inputs and scores of one call on packed rows.
#pragma once

#include <span>

#include "lossd/tensor.h"
#include "lossd/v1/losses.pb.h"

namespace lossd {

// Each whole sequence is its ranks' parts in rank order. All tensors are on the host.
struct JoinedShares {
  struct Rank {
    Shape shape;                   // of its positions
    std::vector<int64_t> offsets;  // [B + 1], into those
    std::vector<int64_t> starts;   // [B]: where each of its parts begins in the whole
    bool has_second_logp = false;
    bool served = false;
  };

  // Throws the error of the first rank that failed, and refuses shares that contradict each other.
  // Any rank that has the same shares comes to the same verdict.
  explicit JoinedShares(std::span<const std::string> shares);

  v1::Loss loss;
  // For MakeLoss. The positions are [1, N]. Hidden states and heads have shapes but no memory.
  TensorMap inputs;
  // By the names of scores_only.h, in float64: [1, N], or [B] for the sums of logits.
  TensorMap scores;
  std::vector<Rank> ranks;
  bool wants_gradients = false;  // on any rank
};

}  // namespace lossd
