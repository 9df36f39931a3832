"""Fused, exact LLM training losses.

The losses are in `lossd.torch`. `lossd.hf`, `lossd.trl` and `lossd.verl` put them into trainers.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from lossd import _core
from lossd.client import Client, Head, connect, report
from lossd.errors import Error, InvalidArgumentError, LossdWarning

__version__ = _core.version
__all__ = ["Client", "Error", "Head", "InvalidArgumentError", "LossdWarning", "connect", "report"]

if TYPE_CHECKING:
    from lossd import hf as hf
    from lossd import torch as torch
    from lossd import trl as trl
else:

    def __getattr__(name: str) -> ModuleType:
        # On first use, as they load PyTorch. Importing lossd.verl changes verl, so it is not here.
        if name in ("hf", "torch", "trl"):
            return importlib.import_module(f"lossd.{name}")
        raise AttributeError(f"module 'lossd' has no attribute {name!r}")
