"""What the policy-gradient losses share: the count of tokens that they divide by."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from lossd import _tensors
from lossd.errors import InvalidArgumentError
from lossd.torch import _sequence_group, _vocab_group
from lossd.torch._module import LossModule


class PolicyLoss(LossModule):
    def _items_per_process(
        self, total: Tensor | None, mask: Tensor, hidden: Tensor
    ) -> Tensor | None:
        """DDP averages gradients, so each process divides by its share of the world's tokens.

        The ranks of a `sequence_group` and of a `vocab_group` have one batch between them, and
        count as one process.
        """
        if not (dist.is_available() and dist.is_initialized()):
            return total
        copies = _vocab_group.size(self.vocab_group)
        together = copies * _sequence_group.size(self.sequence_group)
        if together > 1 and together == dist.get_world_size():
            return total  # There is one batch, whose tokens the core counts itself.
        if total is None:
            total = self._live_tokens(mask, hidden, together > 1)
            dist.all_reduce(total)
            total = total // copies
        if not isinstance(total, Tensor):
            return total  # The call refuses it.
        return total.double() * together / dist.get_world_size()

    def _live_tokens(self, mask: Tensor, hidden: Tensor, in_group: bool) -> Tensor:
        try:
            given = _vocab_group.local_inputs(
                {"_input": hidden, "attention_mask": mask}, (), self.vocab_group
            )
            hidden, mask = (_tensors.check(name, value) for name, value in given.items())
        except InvalidArgumentError:
            if not in_group:
                raise
            # The call will refuse them on all ranks, which must first get past the all-reduce.
            device = "cpu" if "gloo" in dist.get_backend_config() else "cuda"
            return torch.zeros((), dtype=torch.int64, device=device)
        return mask.count_nonzero().to(hidden.device)
