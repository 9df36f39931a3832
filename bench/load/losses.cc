#include "bench/load/losses.h"

#include "base/fail.h"

namespace lossd::load {
namespace {

using In = const Given&;
using Matrix = LossCase::Matrix;
using Other = LossCase::Other;
using Rows = LossCase::Rows;
namespace want = reference;

// Summed scores of long sequences would saturate the sigmoid, and leave Backward nothing to do.
template <class Options>
Options Averaging() {
  Options options;
  options.set_average_log_prob(true);
  return options;
}

v1::KlDivOptions KlOfLogs() {
  v1::KlDivOptions options;
  options.set_log_target(true);
  options.set_reduction(v1::Terms::BATCHMEAN);
  return options;
}

Request Grpo(In in) {
  return calls::Grpo({}, in.model,
                     {in.ids, in.mask, in.advantages, in.reference_logp, in.old_logp});
}

Request Dpo(In in) {
  return calls::Dpo(Averaging<v1::DpoOptions>(), in.model, in.labels, in.other);
}
Request Cpo(In in) { return calls::Cpo(Averaging<v1::CpoOptions>(), in.model, in.labels); }
Request Kto(In in) {
  return calls::Kto(Averaging<v1::KtoOptions>(), in.model, in.labels, in.chosen);
}
Request Simpo(In in) { return calls::Simpo({}, in.model, in.labels); }
Request Orpo(In in) { return calls::Orpo({}, in.model, in.labels); }
Request Logprobs(In in) { return calls::Logprobs({}, in.model, in.ids, in.mask); }
Request LinearCe(In in) { return calls::LinearCrossEntropy({}, in.model, in.labels); }
Request DistilJsd(In in) { return calls::DistilJsd({}, in.model, in.other, in.labels); }
Request DistilCosine(In in) { return calls::DistilCosine({}, in.model, in.other, in.labels); }
Request LinearJsd(In in) { return calls::LinearJsd({}, in.model, in.other, in.labels); }
Request Divergence(In in) { return calls::Divergence({}, in.model, in.other, in.mask); }
Request Ce(In in) { return calls::CrossEntropy({}, in.model.hidden, in.labels); }
Request KlDiv(In in) { return calls::KlDiv(KlOfLogs(), in.model.hidden, in.other.hidden); }
Request Jsd(In in) { return calls::Jsd({}, in.model.hidden, in.other.hidden, in.labels); }
Request Tvd(In in) { return calls::Tvd({}, in.model.hidden, in.other.hidden, in.labels); }
Request CeTvd(In in) { return calls::CeTvd({}, in.model.hidden, in.other.hidden, in.labels); }
Request LinearKl(In in) { return calls::LinearKlDiv({}, in.model, in.other.hidden, in.labels); }
Request TopK(In in) { return calls::TopKDistillation({}, in.model, in.top, in.labels); }
Request Centering(In in) {
  return calls::ScoreCentering(
      {}, in.model, {in.ids, in.mask, in.advantages, in.old_logp, in.top.ids, in.top.logp});
}

constexpr std::array<LossCase, 20> kLosses = {{
    {"logprobs", Rows::kSequences, Matrix::kNone, false, Logprobs, want::Logprobs},
    {"grpo", Rows::kSequences, Matrix::kNone, false, Grpo, want::Grpo},
    {"dpo", Rows::kPairs, Matrix::kNone, true, Dpo, want::Dpo},
    {"cpo", Rows::kPairs, Matrix::kNone, false, Cpo, want::Cpo},
    {"simpo", Rows::kPairs, Matrix::kNone, false, Simpo, want::Simpo},
    {"orpo", Rows::kPairs, Matrix::kNone, false, Orpo, want::Orpo},
    {"kto", Rows::kSequences, Matrix::kNone, false, Kto, want::Kto},
    {"linear_cross_entropy", Rows::kFlat, Matrix::kNone, false, LinearCe, want::Hard},
    {"distil_jsd", Rows::kFlat, Matrix::kNone, true, DistilJsd, want::Blend, want::JsdOfLogits},
    {"distil_cosine", Rows::kFlat, Matrix::kNone, true, DistilCosine, want::Blend, want::Cosine},
    {"linear_jsd", Rows::kFlat, Matrix::kNone, true, LinearJsd, want::Soft, want::JsdOfLogits},
    {"divergence", Rows::kSequences, Matrix::kNone, true, Divergence, want::Divergence,
     want::JsdOfLogits},
    {"cross_entropy", Rows::kFlat, Matrix::kLogits, false, Ce, want::Hard},
    {"kl_div", Rows::kUnmasked, Matrix::kLogProbs, true, KlDiv, want::Soft, want::Kl},
    {"jsd", Rows::kFlat, Matrix::kLogProbs, true, Jsd, want::Soft, want::Jsd},
    {"tvd", Rows::kFlat, Matrix::kProbs, true, Tvd, want::Soft, want::Tvd},
    {"linear_kl_div", Rows::kFlat, Matrix::kNone, true, LinearKl, want::Soft, want::KlFromProbs,
     Other::kProbs},
    {"ce_tvd", Rows::kFlat, Matrix::kLogits, true, CeTvd, want::CeTvd, want::TvdOfLogits},
    {"top_k_distillation", Rows::kFlat, Matrix::kNone, true, TopK, want::Soft, want::JsdOfTopK,
     Other::kTopK},
    {"score_centering", Rows::kSequences, Matrix::kNone, true, Centering, want::ScoreCentering,
     want::ExpectedLogp, Other::kTopK},
}};

}  // namespace

const LossCase& FindLoss(const std::string& name) {
  std::string names;
  for (const LossCase& loss : kLosses) {
    if (name == loss.name) return loss;
    names += (names.empty() ? "" : ", ") + std::string(loss.name);
  }
  Refuse("--loss: got '{}', want one of {}", name, names);
}

}  // namespace lossd::load
