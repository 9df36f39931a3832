"""Fused, exact LLM training losses. The losses are in `lossd.torch`."""

from lossd import _core
from lossd.client import Client, connect
from lossd.errors import Error, InvalidArgumentError, LossdWarning

__version__ = _core.version
__all__ = ["Client", "Error", "InvalidArgumentError", "LossdWarning", "connect"]
