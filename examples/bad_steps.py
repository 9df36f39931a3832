"""Five small GRPO runs on a server: a healthy one, and four that each get one fault.

    python examples/bad_steps.py --address 127.0.0.1:50051

docs/bad-steps.md hunts the faults down.
"""

from __future__ import annotations

import argparse
import math
import time

import torch

import lossd
from lossd.torch import FusedLinearGRPOLoss

RUNS = ("healthy", "outlier", "collapse", "mismatch", "nan")
SEQUENCES, POSITIONS, HIDDEN, VOCAB = 4, 16, 32, 500
BAD_TOKEN = (2, 5)  # its sequence and position


class Run:
    """Samples tokens from a random head, and takes a loss on them that is slightly off policy."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.faulty_steps = 0
        self.bad_token_id: int | None = None
        self._generator = torch.Generator().manual_seed(RUNS.index(name))
        self._weight = self._noise(0.3, VOCAB, HIDDEN)

    def _noise(self, scale: float, *shape: int) -> torch.Tensor:
        return scale * torch.randn(shape or (SEQUENCES, POSITIONS), generator=self._generator)

    def step(self, faulty: bool) -> None:
        """The collapse and the mismatch last. The other two faults strike once."""
        self.faulty_steps += faulty
        fault = self.name if faulty else None
        hidden = self._noise(30 if fault == "collapse" else 1, SEQUENCES, POSITIONS, HIDDEN)
        logp = (hidden @ self._weight.T).log_softmax(-1)
        ids = logp.exp().flatten(0, 1).multinomial(1, generator=self._generator)
        ids = ids.view(SEQUENCES, POSITIONS)
        old = logp.gather(-1, ids[..., None])[..., 0] + self._noise(0.05)
        if fault in ("outlier", "nan") and self.faulty_steps == 1:
            self.bad_token_id = int(ids[BAD_TOKEN])
            if fault == "outlier":
                old[BAD_TOKEN] -= 12
            else:
                hidden[BAD_TOKEN] = math.nan
        rewards = self._noise(1, SEQUENCES)
        loss, _ = FusedLinearGRPOLoss(beta=0)(
            hidden.requires_grad_(),
            self._weight,
            ids,
            torch.ones_like(ids),
            rewards - rewards.mean(),
            old_per_token_logps=old,
            vllm_is_ratio=self._noise(0.6 if fault == "mismatch" else 0.01).exp(),
        )
        loss.backward()
        assert hidden.grad is not None
        lossd.report(reward=rewards.mean(), grad_norm=hidden.grad.norm())


def train(address: str, runs: list[Run], steps: int, faulty: bool) -> None:
    for run in runs:
        with lossd.connect(address, run=run.name):
            for _ in range(steps):
                run.step(faulty)


def main() -> None:
    parser = argparse.ArgumentParser(description="Puts four faults into small GRPO runs.")
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--healthy-seconds", type=int, default=40, help="before the faults")
    parser.add_argument("--faulty-seconds", type=int, default=360)
    options = parser.parse_args()
    runs = [Run(name) for name in RUNS]
    began = time.monotonic()
    while (seconds := time.monotonic() - began) < options.healthy_seconds + options.faulty_seconds:
        train(options.address, runs, 1, faulty=seconds >= options.healthy_seconds)
        time.sleep(1)


if __name__ == "__main__":
    main()
