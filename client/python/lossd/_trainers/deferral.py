"""Runs a model's forward pass with `DeferredLogits` in the place of its head's result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lossd._trainers import column_parallel, head, named
from lossd._trainers.logits import DeferredLogits, Operands, Transform
from lossd._trainers.patching import replaced
from lossd.errors import Error, InvalidArgumentError
from lossd.torch import FusedLinearCrossEntropyLoss, logprobs
from lossd.torch._compiler import uncompiled


class Deferral:
    """After `activate`, the head of `model` returns `DeferredLogits`. Counts their losses."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.losses = 0
        self._style: column_parallel.Style | None = None

    @uncompiled
    def activate(self) -> contextlib.ExitStack:
        """Takes effect at once, and lasts until the end of a `with` block on the result."""
        outer, linear, _ = head.parts_of(self.model)
        # Accelerate wraps `forward` only to move tensors, which `head.with_weights` does too.
        forward: Any = linear._old_forward if hasattr(linear, "_hf_hook") else linear.forward
        self._style = column_parallel.style_of(linear, forward)
        forward = self._style.forward if self._style else forward
        if getattr(forward, "__func__", None) is not torch.nn.Linear.forward:
            raise InvalidArgumentError(
                f"the head of {type(self.model).__name__}: got a replaced `forward`, which lossd "
                "would skip, want that of torch.nn.Linear; remove it"
            )
        # Replacing `forward` lets hooks on the head run, and see the deferred logits. An FSDP2 unit
        # is skipped with its hooks, which gather the weight: they run when the loss is computed.
        unit = head.fsdp2_unit_of(self.model)
        owner, name = (outer, "forward") if unit is None else (unit, "_call_impl")
        undo = contextlib.ExitStack()
        undo.enter_context(head.eager(self.model))
        undo.enter_context(column_parallel.without_hooks(linear))
        undo.enter_context(replaced(owner, name, self._defer))
        undo.enter_context(replaced(linear, named.DEFERRED, True))
        return undo

    @uncompiled
    def _defer(self, input: Tensor, adapter_names: object = None) -> DeferredLogits:
        if adapter_names is not None:
            raise InvalidArgumentError(
                "adapter_names: got adapters that differ between rows, want the same for all; use "
                "`set_adapter`"
            )
        if self._style is not None:
            input = self._style.whole_input(input)
        kind = input.device.type
        autocast = contextlib.nullcontext if kind == "meta" else _autocast_now(kind)
        transform = Transform(head.shape_of(self.model)[0])
        return DeferredLogits(
            input, transform, self.model, autocast, self._cross_entropy, self._parameters()
        )

    def _parameters(self) -> tuple[Tensor, ...]:
        """See `DeferredLogits.parameters`. A loss inside the forward pass needs none."""
        return ()

    @uncompiled
    def _cross_entropy(
        self,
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
        with logits.autocast():
            return self._compute(loss, logits, target)

    def _compute(self, loss: Any, logits: DeferredLogits, target: Tensor) -> Tensor:
        def compute(operands: Operands) -> tuple[Tensor]:
            (hidden, weight, bias, scale, softcap), group = column_parallel.with_group(operands)
            ids = target.to(hidden.device)
            if scale == 1:
                loss.vocab_group = group
                return (loss(weight, hidden, ids, bias),)
            # The cross-entropy class has no scale, and scaling 16-bit hidden states would round.
            live = ids != loss.ignore_index
            logp = logprobs(
                hidden, weight, ids, bias, live, 1.0, scale, softcap, vocab_group=group
            ).logp
            assert logp is not None
            if loss.reduction == "none":
                return (-logp,)
            return (-logp.sum() / (live.sum().clamp(min=1) if loss.reduction == "mean" else 1),)

        return head.with_weights(self.model, logits.hidden, logits.transform, compute)[0]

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
    """Stands in for a backbone's output: it has hidden states, and None in any other field."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    """A model's logits are `transform(head(hidden_scale * hidden))`."""

    hidden_scale: float
    transform: Transform


class DryRun(Deferral):
    """Shows what a model's code does to its logits, by a forward pass on made-up hidden states.

    No layer runs and no weight is read, so the model may be sharded or on the meta device.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        width = head.shape_of(model)[1]
        self.ids = torch.zeros(1, 2, dtype=torch.int64, device="cpu")
        # Small integers are exact in every floating type. Their rows differ in mean and norm, so a
        # normalisation between the backbone and the head cannot pass for a constant scale.
        self.hidden = (torch.arange(2 * width, device="cpu") % 7 - 2.0).view(1, 2, width)

    def run(self, forward: Callable[..., Any], **inputs: Tensor) -> Any:
        """The output of `forward(model, ...)`, or None if that needs more than hidden states."""
        linear = head.parts_of(self.model).linear
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if linear not in module.modules():
                    is_backbone = hasattr(module, "base_model_prefix")
                    call = self._backbone if is_backbone else self._layer
                    stack.enter_context(replaced(module, "_call_impl", call))
                    stack.enter_context(replaced(module, "_compiled_call_impl", None))
            # In training, a hook such as spectral normalisation's would update its state.
            stack.enter_context(replaced(linear, "training", False))
            stack.enter_context(self.activate())
            try:
                return forward(self.model, input_ids=self.ids, return_dict=True, **inputs)
            except Error:
                raise
            except Exception:
                return None

    def spec_of(self, output: Any) -> HeadSpec | None:
        """What an output of `run` shows, or None if the model does more than a `HeadSpec` says."""
        logits = getattr(output, "logits", None)
        if not isinstance(logits, DeferredLogits) or logits.hidden.shape != self.hidden.shape:
            return None
        seen = logits.hidden.float()
        scale = float(seen.flatten()[0] / self.hidden.flatten()[0])
        is_scaled = torch.allclose(seen, self.hidden * scale)
        return HeadSpec(scale, logits.transform) if is_scaled else None

    def _backbone(self, *args: object, **kwargs: object) -> _BackboneOutput:
        return _BackboneOutput(self.hidden.clone())

    def _layer(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError

    def _compute(self, loss: Any, logits: DeferredLogits, target: Tensor) -> Tensor:
        return torch.zeros(target.shape if loss.reduction == "none" else (), device="cpu")
