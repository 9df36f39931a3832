"""Replaces attributes of other libraries' objects, and puts them back."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from lossd.errors import InvalidArgumentError

T = TypeVar("T")


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of a module or an instance, where it may hide one of the class."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


@contextlib.contextmanager
def set_to(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Sets a context variable for the length of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def require_parameters(
    package: str, function: Callable[..., Any], known: Sequence[Sequence[str]], advice: str
) -> None:
    """Refuses a hook whose parameters, after the first, are none of the `known` lists."""
    names = list(inspect.signature(function).parameters)[1:]
    if names not in [list(parameters) for parameters in known]:
        raise InvalidArgumentError(
            f"{package}: got {function.__qualname__}({', '.join(names)}), "
            f"want ({', '.join(known[-1])}); {advice}"
        )
