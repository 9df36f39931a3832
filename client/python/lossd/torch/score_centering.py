"""REINFORCE with score centering. docs/losses.md has the formula."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from lossd.errors import InvalidArgumentError
from lossd.torch._module import as_tensor
from lossd.torch._policy import PolicyLoss
from lossd.torch._step import Weight


class ISCorrection(NamedTuple):
    """A token's importance weight: its ratio of policy to sampler, if that is in [low, high].

    Elsewhere the weight is 0 for `outside="drop"`, or the nearer bound for `"clamp"`. With
    `sign="ppo"` the band is [0, high] for an advantage of at least 0, and [low, 3] for the others.
    """

    low: float = 0.0
    high: float = math.inf
    outside: str = "drop"
    sign: str = "both"


class FusedLinearScoreCenteringLoss(PolicyLoss):
    """REINFORCE less the score that is expected under the sampler's top-k tokens.

    `chunk_size` is accepted for Liger-Kernel's sake and has no effect.
    """

    _kind = "score_centering"

    def __init__(
        self,
        score_center: bool = True,
        correction: ISCorrection | None = None,
        temperature: float = 1.0,
        eps: float = 1e-6,
        chunk_size: int | None = None,
        vocab_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            vocab_group,
            score_center=score_center,
            correction=correction,
            temperature=temperature,
            eps=eps,
        )

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        if (correction := options["correction"]) is None:
            return options
        # Liger-Kernel's own class has the same fields.
        if getattr(correction, "_fields", None) != ISCorrection._fields:
            raise InvalidArgumentError(
                f"correction: got {correction!r}, want an ISCorrection or None"
            )
        return options | {"correction": correction._asdict()}

    def forward(
        self,
        _input: Tensor,
        lin_weight: Weight,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        sampler_token_logps: Tensor,
        sampler_topk_ids: Tensor,
        sampler_topk_logps: Tensor,
        bias: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss, and the means `entropy`, `kl_head` and `frac_masked` by name."""
        items = self._items_per_process(as_tensor(num_items_in_batch), attention_mask, _input)
        out = self._run(
            _input=_input,
            lin_weight=lin_weight,
            selected_token_ids=selected_token_ids,
            attention_mask=attention_mask,
            advantages=advantages,
            sampler_token_logps=sampler_token_logps,
            sampler_topk_ids=sampler_topk_ids,
            sampler_topk_logps=sampler_topk_logps,
            bias=bias,
            num_items_in_batch=items,
        )
        return out["loss"], {name: out[name] for name in ("entropy", "kl_head", "frac_masked")}
