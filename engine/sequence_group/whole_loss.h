// The second half of a step whose sequences are split over ranks. Each rank has scored its own rows
// with Request::scores_only. Here the loss's own formula runs on the shares of all of them, and
// gives the outputs, and the gradient of each rank's scores.
#pragma once

#include "engine/losses/loss.h"
#include "engine/sequence_group/joined_shares.h"
#include "kernels/backend.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {

// The derivative of the whole loss with respect to one rank's scores. It is all that the rank keeps
// of the others for Backward.
class ScoreGradients {
 public:
  explicit ScoreGradients(TensorMap unit) : unit_(std::move(unit)) {}

  // Turns the upstream gradient of the loss into that of the rank's scores. Waits for it.
  TensorMap Upstream(const TensorMap& of_loss, const Placement& placement) const;

 private:
  TensorMap unit_;  // for an upstream gradient of 1: float32 on the host, by output
};

// Immutable, so the calls of a server can share one.
class WholeLoss {
 public:
  // `shares` are in rank order. Throws as JoinedShares does.
  explicit WholeLoss(std::span<const std::string> shares);

  // On the host.
  const TensorMap& outputs() const { return outputs_; }
  ScoreGradients GradientsOf(int64_t rank) const;

  // The step for a server's metrics, on exactly one of the ranks that are served.
  std::optional<v1::Training> TrainingOf(int64_t rank) const;
  // As Report.bad_step, on the rank that has the token at fault. Otherwise empty.
  std::string BadStepOf(int64_t rank) const;

 private:
  void FillScores();
  void LocateBadStep();

  const JoinedShares joined_;
  std::unique_ptr<const Loss> loss_;
  Scores scores_;
  TensorMap outputs_;
  // The gradients of `logp` and `second_logp`, by position in the whole.
  std::vector<float> of_logp_;
  std::vector<float> of_second_logp_;
  std::optional<v1::BadStep> bad_step_;  // its position counts within the part of `bad_rank_`
  int64_t bad_rank_ = 0;
};

}  // namespace lossd
