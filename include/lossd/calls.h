// A typed request for each loss. losses.proto gives the shapes and the outputs.
//
//   Request request = Grpo(options, {hidden, weight}, {.selected_token_ids = ids, ...});
//   Result result = executor.Forward(request, context);
//   Gradients gradients = result.step->Backward(request.inputs, {{"loss", Scalar(1)}}, context);
#pragma once

#include "lossd/executor.h"

namespace lossd::calls {

using Maybe = std::optional<Tensor>;

// A model's last hidden states and its head. A reference or teacher never gets a gradient. The
// weight is cast to the type of the hidden states, and its gradient is float32 if their types
// differ.
struct ModelInputs {
  Tensor hidden;
  Tensor weight;
  Maybe bias = {};
  bool hidden_gradient = true;
  bool head_gradient = true;
  // [V, r], such as LoRA's B: more columns of the weight. `hidden` then has H + r.
  Maybe adapter = {};
  bool adapter_gradient = true;
};

struct GrpoInputs {
  Tensor selected_token_ids;
  Tensor attention_mask;
  Tensor advantages;
  Maybe ref_per_token_logps = {};
  Maybe old_per_token_logps = {};
  std::optional<ModelInputs> reference = {};
  Maybe vllm_is_ratio = {};
  Maybe num_items_in_batch = {};
  Maybe support_ids = {};
  Maybe cu_seqlens = {};
};

struct LogprobsInputs {
  Maybe temperatures = {};
  Maybe score_ids = {};
  Maybe support_ids = {};
};

struct ScoreCenteringInputs {
  Tensor selected_token_ids;
  Tensor attention_mask;
  Tensor advantages;
  Tensor sampler_token_logps;
  Tensor sampler_topk_ids;
  Tensor sampler_topk_logps;
  Maybe num_items_in_batch = {};
};

// A teacher's likeliest tokens, their log-probabilities, and perhaps that of all the others.
struct TeacherTopK {
  Tensor ids;
  Tensor logp;
  Maybe rest_logp = {};
};

Request Logprobs(const v1::LogprobsOptions& options, const ModelInputs& model, const Tensor& ids,
                 const Maybe& mask = {});
Request Logprobs(const v1::LogprobsOptions& options, const ModelInputs& model, const Tensor& ids,
                 const Maybe& mask, const LogprobsInputs& inputs);
Request Grpo(const v1::GrpoOptions& options, const ModelInputs& policy, const GrpoInputs& inputs);
Request ScoreCentering(const v1::ScoreCenteringOptions& options, const ModelInputs& policy,
                       const ScoreCenteringInputs& inputs);

// With `cu_seqlens`, the sequences are packed into one run of rows.
Request Dpo(const v1::DpoOptions& options, const ModelInputs& policy, const Tensor& target,
            const std::optional<ModelInputs>& reference = {}, const Maybe& cu_seqlens = {});
Request Cpo(const v1::CpoOptions& options, const ModelInputs& policy, const Tensor& target,
            const Maybe& cu_seqlens = {});
Request Simpo(const v1::SimpoOptions& options, const ModelInputs& policy, const Tensor& target,
              const Maybe& cu_seqlens = {});
Request Orpo(const v1::OrpoOptions& options, const ModelInputs& policy, const Tensor& target,
             const Maybe& nll_target = {}, const Maybe& cu_seqlens = {});
Request Kto(const v1::KtoOptions& options, const ModelInputs& policy, const Tensor& target,
            const Tensor& preference_labels, const std::optional<ModelInputs>& reference = {},
            const Maybe& kl = {}, const Maybe& cu_seqlens = {});

Request LinearCrossEntropy(const v1::CrossEntropyOptions& options, const ModelInputs& model,
                           const Tensor& target, const Maybe& ce_weight = {});

Request DistilJsd(const v1::DistillationOptions& options, const ModelInputs& student,
                  const ModelInputs& teacher, const Tensor& true_labels);
Request DistilCosine(const v1::DistillationOptions& options, const ModelInputs& student,
                     const ModelInputs& teacher, const Tensor& true_labels);
Request LinearJsd(const v1::LinearJsdOptions& options, const ModelInputs& student,
                  const ModelInputs& teacher, const Maybe& shift_labels = {});
Request LinearKlDiv(const v1::LinearKlDivOptions& options, const ModelInputs& student,
                    const Tensor& target, const Maybe& shift_labels = {});
Request TopKDistillation(const v1::TopKDistillationOptions& options, const ModelInputs& student,
                         const TeacherTopK& teacher, const Maybe& shift_labels = {});
Request Divergence(const v1::DivergenceOptions& options, const ModelInputs& student,
                   const ModelInputs& teacher, const Maybe& mask = {});

// On given matrices. The first gets a gradient; clear Request::gradients for the value alone.
Request CrossEntropy(const v1::CrossEntropyOptions& options, const Tensor& logits,
                     const Tensor& target, const Maybe& weight = {});
Request KlDiv(const v1::KlDivOptions& options, const Tensor& y_pred, const Tensor& y_true);
Request Jsd(const v1::JsdOptions& options, const Tensor& log_q, const Tensor& log_p,
            const Maybe& shift_labels = {});
Request Tvd(const v1::TvdOptions& options, const Tensor& p, const Tensor& q,
            const Maybe& shift_labels = {});
Request CeTvd(const v1::CeTvdOptions& options, const Tensor& student_logits,
              const Tensor& teacher_logits, const Tensor& target);

}  // namespace lossd::calls
