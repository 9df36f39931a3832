#include "lossd/calls.h"

#include "base/fail.h"
#include "engine/losses/roles.h"

namespace lossd::calls {
namespace {

using v1::Loss;

class Builder {
 public:
  template <class Options>
  Builder(Options* (Loss::*field)(), const Options& options) {
    *(request_.loss.*field)() = options;
  }

  Builder& Input(const std::string& name, const Maybe& tensor, bool gradient = false) {
    if (tensor) request_.inputs[name] = *tensor;
    if (tensor && gradient) request_.gradients[name] = tensor->dtype;
    return *this;
  }

  // The trained model, and perhaps a reference or a teacher, under the names that the loss
  // declares.
  Builder& Models(const ModelInputs& trained, const std::optional<ModelInputs>& other = {}) {
    const Roles roles = RolesOf(request_.loss);
    Add(roles.model, trained);
    if (other)
      Add(roles.other,
          {other->hidden, other->weight, other->bias, false, false, other->adapter, false});
    return *this;
  }

  Request Done() { return std::move(request_); }

 private:
  void Add(const ModelRoles& names, const ModelInputs& model) {
    if (model.bias && names.bias.empty()) {
      Refuse("bias: got a tensor, want none, as this loss takes no bias for {}", names.weight);
    }
    Input(names.hidden, model.hidden, model.hidden_gradient)
        .Input(names.weight, model.weight, model.head_gradient)
        .Input(names.bias, model.bias, model.head_gradient)
        .Input(names.adapter(), model.adapter, model.adapter_gradient);
    if (model.head_gradient && model.weight.dtype != model.hidden.dtype) {
      request_.gradients[names.weight] = DType::kF32;
    }
  }

  Request request_;
};

}  // namespace

Request Logprobs(const v1::LogprobsOptions& options, const ModelInputs& model, const Tensor& ids,
                 const Maybe& mask) {
  return Logprobs(options, model, ids, mask, {});
}

Request Logprobs(const v1::LogprobsOptions& options, const ModelInputs& model, const Tensor& ids,
                 const Maybe& mask, const LogprobsInputs& inputs) {
  return Builder(&Loss::mutable_logprobs, options)
      .Models(model)
      .Input("ids", ids)
      .Input("mask", mask)
      .Input("temperatures", inputs.temperatures)
      .Input("score_ids", inputs.score_ids)
      .Input("support_ids", inputs.support_ids)
      .Done();
}

Request Grpo(const v1::GrpoOptions& options, const ModelInputs& policy, const GrpoInputs& inputs) {
  return Builder(&Loss::mutable_grpo, options)
      .Models(policy, inputs.reference)
      .Input("selected_token_ids", inputs.selected_token_ids)
      .Input("attention_mask", inputs.attention_mask)
      .Input("advantages", inputs.advantages)
      .Input("ref_per_token_logps", inputs.ref_per_token_logps)
      .Input("old_per_token_logps", inputs.old_per_token_logps)
      .Input("vllm_is_ratio", inputs.vllm_is_ratio)
      .Input("num_items_in_batch", inputs.num_items_in_batch)
      .Input("support_ids", inputs.support_ids)
      .Input(kOffsetsInput, inputs.cu_seqlens)
      .Done();
}

Request ScoreCentering(const v1::ScoreCenteringOptions& options, const ModelInputs& policy,
                       const ScoreCenteringInputs& inputs) {
  return Builder(&Loss::mutable_score_centering, options)
      .Models(policy)
      .Input("selected_token_ids", inputs.selected_token_ids)
      .Input("attention_mask", inputs.attention_mask)
      .Input("advantages", inputs.advantages)
      .Input("sampler_token_logps", inputs.sampler_token_logps)
      .Input("sampler_topk_ids", inputs.sampler_topk_ids)
      .Input("sampler_topk_logps", inputs.sampler_topk_logps)
      .Input("num_items_in_batch", inputs.num_items_in_batch)
      .Done();
}

Request Dpo(const v1::DpoOptions& options, const ModelInputs& policy, const Tensor& target,
            const std::optional<ModelInputs>& reference, const Maybe& cu_seqlens) {
  return Builder(&Loss::mutable_dpo, options)
      .Models(policy, reference)
      .Input("target", target)
      .Input(kOffsetsInput, cu_seqlens)
      .Done();
}

Request Cpo(const v1::CpoOptions& options, const ModelInputs& policy, const Tensor& target,
            const Maybe& cu_seqlens) {
  return Builder(&Loss::mutable_cpo, options)
      .Models(policy)
      .Input("target", target)
      .Input(kOffsetsInput, cu_seqlens)
      .Done();
}

Request Simpo(const v1::SimpoOptions& options, const ModelInputs& policy, const Tensor& target,
              const Maybe& cu_seqlens) {
  return Builder(&Loss::mutable_simpo, options)
      .Models(policy)
      .Input("target", target)
      .Input(kOffsetsInput, cu_seqlens)
      .Done();
}

Request Orpo(const v1::OrpoOptions& options, const ModelInputs& policy, const Tensor& target,
             const Maybe& nll_target, const Maybe& cu_seqlens) {
  return Builder(&Loss::mutable_orpo, options)
      .Models(policy)
      .Input("target", target)
      .Input("nll_target", nll_target)
      .Input(kOffsetsInput, cu_seqlens)
      .Done();
}

Request Kto(const v1::KtoOptions& options, const ModelInputs& policy, const Tensor& target,
            const Tensor& preference_labels, const std::optional<ModelInputs>& reference,
            const Maybe& kl, const Maybe& cu_seqlens) {
  return Builder(&Loss::mutable_kto, options)
      .Models(policy, reference)
      .Input("target", target)
      .Input("preference_labels", preference_labels)
      .Input("kl", kl)
      .Input(kOffsetsInput, cu_seqlens)
      .Done();
}

Request LinearCrossEntropy(const v1::CrossEntropyOptions& options, const ModelInputs& model,
                           const Tensor& target, const Maybe& ce_weight) {
  return Builder(&Loss::mutable_linear_cross_entropy, options)
      .Models(model)
      .Input("target", target)
      .Input("ce_weight", ce_weight)
      .Done();
}

Request DistilJsd(const v1::DistillationOptions& options, const ModelInputs& student,
                  const ModelInputs& teacher, const Tensor& true_labels) {
  return Builder(&Loss::mutable_distil_jsd, options)
      .Models(student, teacher)
      .Input("true_labels", true_labels)
      .Done();
}

Request DistilCosine(const v1::DistillationOptions& options, const ModelInputs& student,
                     const ModelInputs& teacher, const Tensor& true_labels) {
  return Builder(&Loss::mutable_distil_cosine, options)
      .Models(student, teacher)
      .Input("true_labels", true_labels)
      .Done();
}

Request LinearJsd(const v1::LinearJsdOptions& options, const ModelInputs& student,
                  const ModelInputs& teacher, const Maybe& shift_labels) {
  return Builder(&Loss::mutable_linear_jsd, options)
      .Models(student, teacher)
      .Input("shift_labels", shift_labels)
      .Done();
}

Request LinearKlDiv(const v1::LinearKlDivOptions& options, const ModelInputs& student,
                    const Tensor& target, const Maybe& shift_labels) {
  return Builder(&Loss::mutable_linear_kl_div, options)
      .Models(student)
      .Input("target", target)
      .Input("shift_labels", shift_labels)
      .Done();
}

Request TopKDistillation(const v1::TopKDistillationOptions& options, const ModelInputs& student,
                         const TeacherTopK& teacher, const Maybe& shift_labels) {
  return Builder(&Loss::mutable_top_k_distillation, options)
      .Models(student)
      .Input("teacher_ids", teacher.ids)
      .Input("teacher_logp", teacher.logp)
      .Input("teacher_rest_logp", teacher.rest_logp)
      .Input("shift_labels", shift_labels)
      .Done();
}

Request Divergence(const v1::DivergenceOptions& options, const ModelInputs& student,
                   const ModelInputs& teacher, const Maybe& mask) {
  return Builder(&Loss::mutable_divergence, options)
      .Models(student, teacher)
      .Input("mask", mask)
      .Done();
}

Request CrossEntropy(const v1::CrossEntropyOptions& options, const Tensor& logits,
                     const Tensor& target, const Maybe& weight) {
  return Builder(&Loss::mutable_cross_entropy, options)
      .Input("_input", logits, true)
      .Input("target", target)
      .Input("weight", weight)
      .Done();
}

Request KlDiv(const v1::KlDivOptions& options, const Tensor& y_pred, const Tensor& y_true) {
  return Builder(&Loss::mutable_kl_div, options)
      .Input("y_pred", y_pred, true)
      .Input("y_true", y_true)
      .Done();
}

Request Jsd(const v1::JsdOptions& options, const Tensor& log_q, const Tensor& log_p,
            const Maybe& shift_labels) {
  return Builder(&Loss::mutable_jsd, options)
      .Input("log_q", log_q, true)
      .Input("log_p", log_p)
      .Input("shift_labels", shift_labels)
      .Done();
}

Request Tvd(const v1::TvdOptions& options, const Tensor& p, const Tensor& q,
            const Maybe& shift_labels) {
  return Builder(&Loss::mutable_tvd, options)
      .Input("p", p, true)
      .Input("q", q)
      .Input("shift_labels", shift_labels)
      .Done();
}

Request CeTvd(const v1::CeTvdOptions& options, const Tensor& student_logits,
              const Tensor& teacher_logits, const Tensor& target) {
  return Builder(&Loss::mutable_ce_tvd, options)
      .Input("student_logits", student_logits, true)
      .Input("teacher_logits", teacher_logits)
      .Input("target", target)
      .Done();
}

}  // namespace lossd::calls
