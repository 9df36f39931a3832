"""Group relative policy optimisation."""

from __future__ import annotations

from torch import Tensor
from torch.distributed import ProcessGroup

from lossd.torch._module import as_tensor
from lossd.torch._policy import PolicyLoss
from lossd.torch._step import Weight


class FusedLinearGRPOLoss(PolicyLoss):
    """GRPO, DAPO, GSPO and their relatives, through the head. See docs/losses.md.

    `compiled` and `chunk_size` are accepted for Liger-Kernel's sake and have no effect.
    docs/shards.md describes `sequence_group` and `cu_seqlens`.
    """

    _kind = "grpo"
    loss_type: str

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
        sequence_group: ProcessGroup | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            beta=beta,
            use_ref_model=use_ref_model,
            epsilon_low=epsilon_low,
            epsilon_high=epsilon_high,
            loss_type=loss_type,
            max_completion_length=max_completion_length,
            importance_sampling_level=importance_sampling_level,
            sapo_temperature_pos=sapo_temperature_pos,
            sapo_temperature_neg=sapo_temperature_neg,
            temperature=temperature,
            delta=delta,
            use_bias_correction_kl=use_bias_correction_kl,
            vespo_k_pos=vespo_k_pos,
            vespo_lambda_pos=vespo_lambda_pos,
            vespo_k_neg=vespo_k_neg,
            vespo_lambda_neg=vespo_lambda_neg,
            sequence_group=sequence_group,
        )

    def forward(
        self,
        _input: Tensor,
        lin_weight: Weight,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Weight | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
        support_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns (loss, (kl, clip_ratio)), or (loss, (clip_ratio,)) when beta is 0.

        With `support_ids` [B, T, S], the log-probabilities of both heads are normalised as in
        `logprobs`. Those that are passed in must have been normalised likewise.
        """
        items = as_tensor(num_items_in_batch)
        if self.loss_type in ("dapo", "cispo", "vespo"):
            items = self._items_per_process(items, attention_mask, _input)
        out = self._run(
            _input=_input,
            lin_weight=lin_weight,
            selected_token_ids=selected_token_ids,
            attention_mask=attention_mask,
            advantages=advantages,
            bias=bias,
            ref_per_token_logps=ref_per_token_logps,
            old_per_token_logps=old_per_token_logps,
            ref_input=ref_input,
            ref_weight=ref_weight,
            ref_bias=ref_bias,
            vllm_is_ratio=vllm_is_ratio,
            num_items_in_batch=items,
            support_ids=support_ids,
            cu_seqlens=cu_seqlens,
        )
        return out["loss"], tuple(out[name] for name in ("kl", "clip_ratio") if name in out)
