"""Divergences of two [N, V] matrices. Only the first gets a gradient; neither is renormalised."""

from __future__ import annotations

from torch import Tensor

from lossd.torch._module import LossModule
from lossd.torch._step import InputNames


class KLDIVLoss(LossModule):
    """KL divergence of the log-probabilities `y_pred` from `y_true`, as torch.nn.KLDivLoss."""

    _kind = "kl_div"
    _models = (InputNames("y_pred"),)

    def __init__(
        self,
        eps: float = 1e-10,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        if reduce is not None and not reduce:
            reduction = "none"
        elif size_average is not None or reduce is not None:
            reduction = "mean" if size_average is None or size_average else "sum"
        super().__init__(eps=eps, reduction=reduction, log_target=log_target)

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return self._run(y_pred=y_pred, y_true=y_true)["loss"]


class JSD(LossModule):
    """Jensen-Shannon divergence of log-probabilities: KL(p, q) at beta 0 and KL(q, p) at 1."""

    _kind = "jsd"
    _models = (InputNames("log_q"),)

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__(beta=beta, ignore_index=ignore_index)

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return self._run(log_q=log_q, log_p=log_p, shift_labels=shift_labels)["loss"]


class TVDLoss(LossModule):
    """Total variation distance of probabilities."""

    _kind = "tvd"
    _models = (InputNames("p"),)

    def __init__(self, reduction: str = "batchmean", ignore_index: int = -100) -> None:
        super().__init__(reduction=reduction, ignore_index=ignore_index)

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return self._run(p=p, q=q, shift_labels=shift_labels)["loss"]
