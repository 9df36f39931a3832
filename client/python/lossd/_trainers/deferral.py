"""Runs a model's forward pass with its logits deferred: for a loss, or to learn its head's form."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lossd._trainers import head
from lossd._trainers.logits import DeferredLogits, Transform
from lossd._trainers.patching import replaced
from lossd.errors import Error, InvalidArgumentError
from lossd.torch import FusedLinearCrossEntropyLoss, logprobs
from lossd.torch._compiler import uncompiled


class Deferral:
    """One forward pass of `model`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.losses = 0

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        linear = head.linear_of(self.model)
        if "forward" in vars(linear) and not hasattr(linear, "_hf_hook"):  # Accelerate's only moves
            raise InvalidArgumentError(
                f"the head of {type(self.model).__name__}: got a replaced `forward`, which lossd "
                "would skip, want that of torch.nn.Linear; remove it"
            )
        # Hooks on the head still run, and see the deferred logits. FSDP2's wait for the loss.
        unit = head.fsdp2_unit_of(self.model)
        owner, name = (linear, "forward") if unit is None else (unit, "_call_impl")
        with replaced(owner, name, self._defer):
            yield

    @uncompiled
    def _defer(self, input: Tensor) -> DeferredLogits:
        kind = input.device.type
        autocast = contextlib.nullcontext if kind == "meta" else _autocast_now(kind)
        return DeferredLogits(
            input,
            Transform(head.shape_of(self.model)[0]),
            type(self.model).__name__,
            functools.partial(self._cross_entropy, autocast),
        )

    @uncompiled
    def _cross_entropy(
        self,
        autocast: Callable[[], contextlib.AbstractContextManager[Any]],
        logits: DeferredLogits,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """The parameters from `target` on are those of torch.nn.functional.cross_entropy."""
        if logits.ndim != 2 or target.is_floating_point() or (size_average, reduce) != (None, None):
            logits.refuse("a cross-entropy that is not of [N, V] logits and N labels")
        if logits.transform.logit_scale != 1 and (weight is not None or label_smoothing):
            logits.refuse("a scale together with class weights or label smoothing")
        self.losses += 1
        loss = FusedLinearCrossEntropyLoss(
            weight,
            ignore_index,
            label_smoothing=label_smoothing,
            reduction=reduction,
            softcap=logits.transform.softcap,
        )
        with autocast():
            return self._compute(loss, logits, target)

    def _compute(self, loss: Any, logits: DeferredLogits, target: Tensor) -> Tensor:
        transform = logits.transform

        def compute(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor]:
            weight, bias = transform.cut(weight, bias)
            ids = target.to(hidden.device)
            if transform.logit_scale == 1:
                return (loss(weight, hidden, ids, bias),)
            # The cross-entropy class has no scale, and scaling 16-bit hidden states would round.
            live = ids != loss.ignore_index
            logp = logprobs(
                hidden, weight, ids, bias, live, 1.0, transform.logit_scale, transform.softcap
            ).logp
            assert logp is not None
            if loss.reduction == "none":
                return (-logp,)
            return (-logp.sum() / (live.sum().clamp(min=1) if loss.reduction == "mean" else 1),)

        return head.through_head(self.model, logits.hidden, compute)[0]

    def require_loss(self) -> None:
        if not self.losses:
            raise InvalidArgumentError(
                f"{type(self.model).__name__}: got a forward pass that takes no cross-entropy of "
                "its head's result, want one that does; if another fused loss, such as "
                "Liger-Kernel's, has replaced it, turn that off"
            )


def _autocast_now(kind: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """The product must run in the type that it would have had when the head was called."""
    return functools.partial(
        torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    )


class _BackboneOutput:
    """Hidden states, and None for anything else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class Rehearsal(Deferral):
    """A forward pass that runs no layer and reads no weight, so it suits any model's state."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        width = head.shape_of(model)[1]
        self.ids = torch.zeros(1, 2, dtype=torch.int64, device="cpu")
        # Exact in any floating type, and no multiple of its own normalisation.
        self.hidden = (torch.arange(2 * width, device="cpu") % 7 - 2.0).view(1, 2, width)

    def run(self, forward: Callable[..., Any], **inputs: Tensor) -> Any:
        """The output of `forward(model, ...)`, or None if that needs more than hidden states."""
        linear = head.linear_of(self.model)
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if linear not in module.modules():
                    is_backbone = hasattr(module, "base_model_prefix")
                    call = self._backbone if is_backbone else self._layer
                    stack.enter_context(replaced(module, "_call_impl", call))
            stack.enter_context(self.in_force())
            try:
                return forward(self.model, input_ids=self.ids, return_dict=True, **inputs)
            except Error:
                raise
            except Exception:
                return None

    def _backbone(self, *args: object, **kwargs: object) -> _BackboneOutput:
        return _BackboneOutput(self.hidden.clone())

    def _layer(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError

    def _compute(self, loss: Any, logits: DeferredLogits, target: Tensor) -> Tensor:
        return torch.zeros(target.shape if loss.reduction == "none" else (), device="cpu")
