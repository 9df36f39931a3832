"""Sums the head's gradient on the server over a `Trainer`'s micro-batches, where that is right.

Until a step's last backward pass, the head's `.grad` lacks the sum. `Trainer` reads it only after
that pass, in which DDP also averages it, so clipping and the optimiser see the whole. Wherever
something else could read it earlier, each micro-batch returns its gradient as usual.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from lossd import _gradient_sums, client
from lossd._trainers import head, trl_heads
from lossd._trainers.patching import replaced
from lossd.errors import InvalidArgumentError
from lossd.torch import _step, sampling

# Accelerate's kinds that are one process or DDP. DeepSpeed and FSDP take every micro-batch's.
_PLAIN = ("NO", "MULTI_CPU", "MULTI_GPU")


@contextlib.contextmanager
def summing_on_server(trainer: Any) -> Iterator[None]:
    compute_loss, backward = trainer.compute_loss, trainer.accelerator.backward
    weight: Tensor | None = None  # the head, if the latest micro-batch adds to its sum
    summed: Tensor | None = None  # the head, if any micro-batch of this step has

    def block() -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if weight is None else _gradient_sums.adding(None, weight)

    @functools.wraps(compute_loss)
    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal weight
        if not torch.is_grad_enabled():
            return compute_loss(*args, **kwargs)
        weight = None if trainer.accelerator.sync_gradients else _summable_weight(trainer)
        with block():
            return compute_loss(*args, **kwargs)

    @functools.wraps(backward)
    def adding(loss: Tensor, **kwargs: Any) -> Any:
        nonlocal summed
        if weight is None and summed is not None:
            _ensure_collected(summed, loss)
        summed = weight
        with block():
            return backward(loss, **kwargs)

    with (
        replaced(trainer, "compute_loss", forward),
        replaced(trainer.accelerator, "backward", adding),
    ):
        yield


def _summable_weight(trainer: Any) -> Tensor | None:
    # A sampled gradient travels as a few entries, and a sum of them would be dense.
    if not client.remote() or sampling.is_on() or _may_read_gradients_early(trainer):
        return None
    try:
        models = trl_heads.models_of(trainer)
        linears = [head.linear_of(model) for model in models]
    except InvalidArgumentError:  # a model of the user's own, around a patched one
        return None
    # The sum's terms keep their weights, and an offloaded head is a new copy in each micro-batch.
    if any(map(head.is_offloaded, linears)) or any(map(head.is_sharded, models)):
        return None
    if parametrize.is_parametrized(linears[0]) or not (weight := linears[0].weight).requires_grad:
        return None
    return None if _gradient_sums.has_other_hooks(weight) or not weight.is_leaf else weight


def _may_read_gradients_early(trainer: Any) -> bool:
    accelerator = trainer.accelerator
    between_micro_batches = [
        trainer.training_step,
        *(callback.on_substep_end for callback in trainer.callback_handler.callbacks),
    ]
    return (
        accelerator.distributed_type.value not in _PLAIN
        or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        or not all(map(_is_of_the_libraries, between_micro_batches))
    )


def _is_of_the_libraries(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith(("transformers.", "trl."))


def _ensure_collected(weight: Tensor, loss: Tensor) -> None:
    """Adds the sum to `.grad` now, if no call of lossd in the last backward pass will bring it."""
    total = _gradient_sums.find(weight)
    if total is None or not total.repeats or weight.grad is None:
        return
    if not any(call.weight is weight for call in _step.calls_behind(loss)):
        weight.grad += total.recompute_onto(torch.zeros_like(weight, dtype=torch.float32))
