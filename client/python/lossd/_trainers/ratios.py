"""The importance ratios of a trainer that applies its own formula, which lossd never sees."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lossd import _core, client


class StepRatios:
    """Collects one step's ratios for a server. In process it only warns of an outlier."""

    def __init__(self) -> None:
        self._live: list[Tensor] = []  # each micro-batch's log ratios, on the host
        self._sequences = 0
        self._furthest = math.log(_core.outlier_ratio)
        self._bad_step: dict[str, Any] | None = None

    @torch.no_grad()
    def add(self, log_ratio: Tensor, mask: Tensor, ids: Tensor | None) -> None:
        """Takes a micro-batch, whose sequences are numbered on from the one before.

        All three are [sequences, positions]. Without `ids`, a bad step names only its sequence.
        """
        live = mask != 0
        log_ratio = torch.where(live, log_ratio, 0)
        bad_step = self._find_worse(log_ratio, ids)
        self._sequences += len(log_ratio)
        if client.remote():
            self._live.append(log_ratio[live].cpu())
            self._bad_step = bad_step or self._bad_step
        elif bad_step and bad_step["cause"] == "ratio_outlier":  # The engine warns of a NaN itself.
            summary = "ratio is {value:.3g} at sequence {sequence}"
            if ids is not None:
                summary += ", position {position}, token id {token_id}"
            client.warn_of_bad_step(summary.format(**bad_step))

    def fields(self) -> dict[str, Any]:
        """`ratios` and `bad_step` of the message `Training` in telemetry.proto."""
        ratios = torch.cat([torch.empty(0), *self._live]).double().exp()
        ratios = ratios[~ratios.isnan()]
        if not len(ratios):
            return {"bad_step": self._bad_step}
        bounds = torch.tensor(_core.ratio_bounds, dtype=torch.float64)
        histogram = {
            "counts": torch.bucketize(ratios, bounds).bincount(minlength=len(bounds) + 1).tolist(),
            "sum": float(ratios.clamp(max=_core.largest_summand).sum()),
            "min": float(ratios.min()),
            "max": float(ratios.max()),
        }
        return {"ratios": histogram, "bad_step": self._bad_step}

    def _find_worse(self, log_ratio: Tensor, ids: Tensor | None) -> dict[str, Any] | None:
        """The step's first NaN, or else an outlier that is further from 1 than all before it."""
        if log_ratio.numel() == 0 or math.isnan(self._furthest):
            return None
        distance, index = log_ratio.abs().flatten().max(0)  # NaN counts as the largest
        if float(distance) <= self._furthest:
            return None
        self._furthest = float(distance)
        sequence, position = divmod(int(index), log_ratio.shape[1])
        found = {
            "cause": "non_finite" if distance.isnan() else "ratio_outlier",
            "quantity": "ratio",
            "value": float(log_ratio[sequence, position].double().exp().abs()),
            "sequence": self._sequences + sequence,
        }
        if ids is not None:
            found |= {"position": position, "token_id": int(ids[sequence, position])}
        return found
