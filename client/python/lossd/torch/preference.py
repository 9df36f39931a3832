"""Preference losses. docs/losses.md has their formulas.

In the paired ones, the first half of the batch is chosen and the second rejected. Each returns
(loss, metrics). `compiled` and `chunk_size` are there for Liger-Kernel's sake and have no effect.
docs/shards.md describes `sequence_group` and `cu_seqlens`.
"""

from __future__ import annotations

from torch import Tensor
from torch.distributed import ProcessGroup

from lossd.torch._module import LossModule, as_tensor
from lossd.torch._step import Weight

_PAIRED = (
    "chosen_logps",
    "rejected_logps",
    "chosen_logits_mean",
    "rejected_logits_mean",
    "nll_loss",
    "chosen_rewards",
    "rejected_rewards",
)
_ORPO = (*_PAIRED, "log_odds_ratio", "log_odds_chosen")
_KTO = (
    "chosen_logps_sum",
    "rejected_logps_sum",
    "chosen_logits_sum",
    "rejected_logits_sum",
    "chosen_rewards_sum",
    "rejected_rewards_sum",
)


def _loss_and_metrics(
    outputs: dict[str, Tensor], metrics: tuple[str, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    return outputs["loss"], tuple(outputs[name] for name in metrics)


class FusedLinearDPOLoss(LossModule):
    """Direct preference optimisation, with ten loss types."""

    _kind = "dpo"

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
        sequence_group: ProcessGroup | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            ignore_index=ignore_index,
            beta=beta,
            alpha=alpha,
            compute_nll_loss=compute_nll_loss,
            use_ref_model=use_ref_model,
            average_log_prob=average_log_prob,
            loss_type=loss_type,
            label_smoothing=label_smoothing,
            discopop_tau=discopop_tau,
            sequence_group=sequence_group,
        )

    def forward(
        self,
        lin_weight: Weight,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Weight | None = None,
        ref_bias: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return _loss_and_metrics(
            self._run(
                lin_weight=lin_weight,
                _input=_input,
                target=target,
                bias=bias,
                ref_input=ref_input,
                ref_weight=ref_weight,
                ref_bias=ref_bias,
                cu_seqlens=cu_seqlens,
            ),
            _PAIRED,
        )


class FusedLinearCPOLoss(LossModule):
    """Contrastive preference optimisation, which needs no reference."""

    _kind = "cpo"

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        sequence_group: ProcessGroup | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            ignore_index=ignore_index,
            beta=beta,
            alpha=alpha,
            label_smoothing=label_smoothing,
            compute_nll_loss=compute_nll_loss,
            average_log_prob=average_log_prob,
            sequence_group=sequence_group,
        )

    def forward(
        self,
        lin_weight: Weight,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return _loss_and_metrics(
            self._run(
                lin_weight=lin_weight,
                _input=_input,
                target=target,
                bias=bias,
                cu_seqlens=cu_seqlens,
            ),
            _PAIRED,
        )


class FusedLinearSimPOLoss(LossModule):
    """CPO on mean log-probabilities, with the target margin `gamma`."""

    _kind = "simpo"

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        gamma: float = 0.5,
        chunk_size: int = 1,
        sequence_group: ProcessGroup | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            ignore_index=ignore_index,
            beta=beta,
            alpha=alpha,
            label_smoothing=label_smoothing,
            compute_nll_loss=compute_nll_loss,
            gamma=gamma,
            sequence_group=sequence_group,
        )

    def forward(
        self,
        lin_weight: Weight,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return _loss_and_metrics(
            self._run(
                lin_weight=lin_weight,
                _input=_input,
                target=target,
                bias=bias,
                cu_seqlens=cu_seqlens,
            ),
            _PAIRED,
        )


class FusedLinearORPOLoss(LossModule):
    """Odds-ratio preference optimisation."""

    _kind = "orpo"

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        chunk_size: int = 1,
        sequence_group: ProcessGroup | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            ignore_index=ignore_index,
            beta=beta,
            compute_nll_loss=compute_nll_loss,
            sequence_group=sequence_group,
        )

    def forward(
        self,
        lin_weight: Weight,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return _loss_and_metrics(
            self._run(
                lin_weight=lin_weight,
                _input=_input,
                target=target,
                bias=bias,
                nll_target=nll_target,
                cu_seqlens=cu_seqlens,
            ),
            _ORPO,
        )


class FusedLinearKTOLoss(LossModule):
    """Kahneman-Tversky optimisation, on sequences labelled chosen (true) or rejected."""

    _kind = "kto"

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        sequence_group: ProcessGroup | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            ignore_index=ignore_index,
            beta=beta,
            use_ref_model=use_ref_model,
            average_log_prob=average_log_prob,
            sequence_group=sequence_group,
        )

    def forward(
        self,
        _input: Tensor,
        lin_weight: Weight,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Weight | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | float | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return _loss_and_metrics(
            self._run(
                _input=_input,
                lin_weight=lin_weight,
                target=target,
                bias=bias,
                preference_labels=preference_labels,
                ref_input=ref_input,
                ref_weight=ref_weight,
                ref_bias=ref_bias,
                kl=as_tensor(kl),
                cu_seqlens=cu_seqlens,
            ),
            _KTO,
        )
