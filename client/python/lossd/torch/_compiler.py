"""Keeps torch.compile out of code that hands addresses to the C++ core."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._compile import _disable_dynamo

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def uncompiled(function: FunctionT) -> FunctionT:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):
        return cast(FunctionT, _disable_dynamo(function))  # imports it on the first call
    # The attribute makes a compiled caller break its graph at the call. The strategy stops Dynamo
    # from compiling this function's frame, and those of the functions that it calls.
    vars(function)["_torchdynamo_disable"] = True
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
