"""The fused heads that return log-probabilities and leave the loss to the trainer."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

# From hidden states [N, H], a weight and ids [N] to log-probabilities, and the entropy or None.
# With score ids, the log-probabilities are theirs.
Head = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Any]]


@dataclasses.dataclass(frozen=True)
class Wanted:
    entropy: Literal["none", "logged", "trained"] = "none"
    softcap: float | None = None
    score_ids: Tensor | None = None
    support_ids: Tensor | None = None

    @property
    def sets(self) -> dict[str, Tensor]:
        both = {"score_ids": self.score_ids, "support_ids": self.support_ids}
        return {name: ids for name, ids in both.items() if ids is not None}

    @property
    def extras(self) -> tuple[str, ...]:
        return () if self.entropy == "none" else ("entropy",)


def find(path: str) -> Any:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def unsloth_function(name: str) -> Any:
    """Its packages are registered without being run, as they would want all of Unsloth."""
    for package in ("unsloth_zoo", "unsloth_zoo.fused_losses"):
        if package not in sys.modules:
            if (spec := importlib.util.find_spec(package)) is None:
                raise ModuleNotFoundError(f"No module named {package!r}")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return find(f"unsloth_zoo.fused_losses.fused_linear.{name}")


def lossd(wanted: Wanted) -> Head:
    function = find("lossd.torch.logprobs")

    def head(x: Tensor, w: Tensor, ids: Tensor) -> tuple[Tensor, Any]:
        outputs = ("logp", *wanted.extras)
        out = function(x, w, ids, softcap=wanted.softcap, outputs=outputs, **wanted.sets)
        return out.logp if wanted.score_ids is None else out.score_logp, out.entropy

    return head


def trl(wanted: Wanted) -> Head:
    apply = find("trl.kernels.ChunkedLogProbFunction").apply
    options = (1.0, 32768, wanted.softcap, 1.0, wanted.extras, wanted.support_ids, wanted.score_ids)

    def head(x: Tensor, w: Tensor, ids: Tensor) -> tuple[Tensor, Any]:
        out = apply(x, w, None, ids, *options)
        return out[0 if wanted.score_ids is None else 5], out[1]

    return head


def unsloth(wanted: Wanted) -> Head | None:
    if wanted.support_ids is not None:
        return None
    function = unsloth_function("fused_linear_logprobs")
    options = {
        "logit_softcapping": wanted.softcap or 0.0,
        "return_entropy": bool(wanted.extras),
        "entropy_requires_grad": wanted.entropy == "trained",
    }

    def head(x: Tensor, w: Tensor, ids: Tensor) -> tuple[Tensor, Any]:
        out = function(x, w, ids, **options, **wanted.sets)
        if wanted.score_ids is not None:
            return out[1], None
        return (out[0], out[1]) if wanted.extras else (out, None)

    return head


def verl(wanted: Wanted) -> Head | None:
    head: Head = find("verl.utils.experimental.torch_functional.FusedLinearForPPO")()
    return None if wanted.softcap or wanted.sets else head


def cce(wanted: Wanted) -> Head | None:
    function = find("cut_cross_entropy.linear_cross_entropy")
    options = {"reduction": "none", "filter_eps": None, "softcap": wanted.softcap}
    if wanted.entropy == "trained" or wanted.sets:
        return None
    return lambda x, w, ids: (-function(x, w, ids, **options), None)


# Each is None if it cannot give what is wanted.
HEADS: dict[str, Callable[[Wanted], Head | None]] = {
    make.__name__: make for make in (lossd, trl, unsloth, verl, cce)
}
