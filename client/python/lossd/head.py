"""Exports `Head`, which is defined beside `Client` because each refers to the other."""

from lossd.client import Head

__all__ = ["Head"]
