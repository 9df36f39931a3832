"""Keeps torch.compile out of code that no operator can stand for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def uncompiled(function: FunctionT) -> FunctionT:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        from lossd.torch._graph_break import outside_graph

        return outside_graph(function, *args, **kwargs)

    # Dynamo limits the compilations of each code object, which all these wrappers would share.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(FunctionT, functools.wraps(function)(call))
