"""Fused, exact LLM training losses.

The losses are in `lossd.torch`. `lossd.hf`, `lossd.trl` and `lossd.verl` put them into trainers.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from lossd import _core
from lossd.client import Client, connect, report
from lossd.errors import BadStepWarning, Error, InvalidArgumentError, LossdWarning
from lossd.head import Head

__version__ = _core.version
__all__ = [
    "BadStepWarning",
    "Client",
    "Error",
    "Head",
    "InvalidArgumentError",
    "LossdWarning",
    "connect",
    "report",
]

if TYPE_CHECKING:
    from lossd import hf as hf
    from lossd import torch as torch
    from lossd import trl as trl
else:

    def __getattr__(name: str) -> ModuleType:
        # These load PyTorch, so they are imported on first use. lossd.verl patches verl when it is
        # imported, so it has to be imported by name.
        if name in ("hf", "torch", "trl"):
            return importlib.import_module(f"lossd.{name}")
        raise AttributeError(f"module 'lossd' has no attribute {name!r}")
