"""Fused, exact LLM training losses. The losses are in `lossd.torch`."""

from lossd import _core
from lossd.client import Client, Head, connect, report
from lossd.errors import Error, InvalidArgumentError, LossdWarning

__version__ = _core.version
__all__ = ["Client", "Error", "Head", "InvalidArgumentError", "LossdWarning", "connect", "report"]
