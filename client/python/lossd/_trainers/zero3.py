"""A head that DeepSpeed's ZeRO-3 has partitioned, and which is empty until it is gathered.

Within its engine's forward pass, DeepSpeed gathers any parameter that is read, gathers it again for
the backward pass, and reduces its gradient. So only a head that is read outside that pass, as a
teacher's is, needs lossd's help.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from lossd.errors import InvalidArgumentError


def manages(parameter: object) -> bool:
    return hasattr(parameter, "ds_id")


def is_own_hook(hook: object) -> bool:
    """Such a hook only gathers a module's parameters, as reading them does too."""
    return getattr(hook, "__module__", "").startswith("deepspeed.")


def gathered(values: Iterable[Any]) -> contextlib.AbstractContextManager[object]:
    """Gathers the partitioned parameters among `values` for the block, on all ranks at once.

    A step that was begun in the block keeps a constant's memory until its backward pass.
    """
    absent = [x for x in values if manages(x) and x.ds_status.name != "AVAILABLE"]
    if not absent:
        return contextlib.nullcontext()
    if any(each.ds_status.name == "INFLIGHT" for each in absent):
        raise InvalidArgumentError(
            "deepspeed: got a head that ZeRO-3 is still prefetching, want one that has arrived; "
            "set `stage3_prefetch_bucket_size` to 0"
        )
    zero = sys.modules["deepspeed"].zero
    context: contextlib.AbstractContextManager[object] = zero.GatheredParameters(absent)
    return context
