"""Stand-ins for the two autograd functions through which TRL's trainers reach their heads."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lossd._trainers import adapters, head, trl_heads, zero3
from lossd._trainers.logits import Operands, Transform
from lossd._trainers.patching import require_parameters
from lossd.errors import InvalidArgumentError
from lossd.torch import divergence, logprobs
from lossd.torch._compiler import uncompiled

# The model in training, while an attached trainer scores tokens.
policy: contextvars.ContextVar[Any] = contextvars.ContextVar("policy", default=None)

UNDO = "_lossd_undo"  # the attribute of an attached trainer that undoes `attach`

RELEASE_ADVICE = "install a release from 1.15 to 1.20, as with `pip install 'trl>=1.15,<1.21'`"
_OPTIONAL = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def is_attached(trainer: object) -> bool:
    return UNDO in getattr(trainer, "__dict__", ())


def trl_bases(trainer: object) -> list[type]:
    """The classes of TRL that the trainer is an instance of, nearest first."""
    return [base for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]


class Hook:
    """Takes a function's place in a module of TRL for as long as any trainer is attached."""

    def __init__(
        self,
        modules: Sequence[str],
        name: str,
        compute: Callable[..., Any],
        known: Sequence[Sequence[str]],
    ) -> None:
        """The function is in the first of `modules` that has it, with `known` parameters."""
        self._modules, self._name, self._compute, self._known = modules, name, compute, known
        self._users = 0
        self._original: Any = None

    def _find_module(self, package: str) -> ModuleType:
        for name in self._modules:
            with contextlib.suppress(ImportError):
                module = importlib.import_module(name)
                if getattr(module, self._name, None) is not None:
                    return module
        raise InvalidArgumentError(
            f"{package}: got no {self._name}, want the fused head that it is part of; "
            f"{RELEASE_ADVICE}"
        )

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        package = f"trl {importlib.import_module('trl').__version__}"
        module = self._find_module(package)
        present = getattr(module, self._name)
        if present is not self:
            require_parameters(package, present.forward, self._known, RELEASE_ADVICE)
            self._original = present
            setattr(module, self._name, self)
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and getattr(module, self._name) is self:
                setattr(module, self._name, self._original)

    @uncompiled
    def apply(self, *args: Any) -> Any:
        model = policy.get()
        if model is None:
            return self._original.apply(*args)
        # Both hooks begin with hidden states, weight and bias. Only the policy's have gradients.
        _, linear, tokens = head.handed_over(model)
        head.average_gradient(args[1], head.stored(linear, "weight"))
        head.average_gradient(args[2], head.stored(linear, "bias"))
        if tokens is not None and args[1] is linear.weight:  # see `head.showing_base`
            whole = Transform(len(args[1]))
            adapted = adapters.operands(tokens, args[0], linear.weight, linear.bias, whole)
            args = *adapted[:3], *args[3:]
        with zero3.gathered(args):
            return self._compute(*args)


def _logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = _OPTIONAL,
    *chosen_ids: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """From 1.17, TRL also passes `support_ids` and `score_ids`, and takes a sixth result."""
    support_ids, score_ids = chosen_ids or (None, None)
    wanted = ["logp", *(name for name in outputs if name != "log_probs")]
    x = trl_heads.with_handle(Operands(hidden, weight, bias, logit_scale, softcap))
    arguments = x.hidden, x.weight, targets, x.bias, None, temperature, x.logit_scale, x.softcap
    out = logprobs(*arguments, wanted, support_ids=support_ids, score_ids=score_ids)
    results = (out.logp, *(getattr(out, name) for name in _OPTIONAL))
    if out.score_logp is None:
        return (*results, None) if chosen_ids else results
    # An id outside the support has -inf here, but a finite value in TRL, which multiplies it by 0.
    return *results, out.score_logp.clamp(min=torch.finfo(torch.float32).min)


def _divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    *transforms: Any,  # the student's scale and softcap, then the teacher's
) -> tuple[Tensor, Tensor]:
    student = Operands(student_hidden, student_weight, student_bias, *transforms[:2])
    teacher = Operands(teacher_hidden, teacher_weight, teacher_bias, *transforms[2:])
    student = trl_heads.with_handle(student)
    teacher = trl_heads.with_handle(teacher, is_teacher=True)
    return divergence_of(student, teacher, None, beta, temperature)


def divergence_of(
    student: Operands, teacher: Operands, mask: Tensor | None, beta: float, temperature: float
) -> tuple[Tensor, Tensor]:
    heads = (student.hidden, student.weight, teacher.hidden, teacher.weight)
    transforms = (student.logit_scale, student.softcap, teacher.logit_scale, teacher.softcap)
    return divergence(*heads, student.bias, teacher.bias, mask, beta, temperature, *transforms)


_LOGPROBS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs"),
)
_DIVERGENCE = (
    *("student_hidden", "student_weight", "student_bias"),
    *("teacher_hidden", "teacher_weight", "teacher_bias", "beta", "temperature"),
    *("student_logit_scale", "student_final_logit_softcapping"),
    *("teacher_logit_scale", "teacher_final_logit_softcapping"),
)
LOGPROBS = Hook(
    ["trl.trainer.utils"],
    "_ChunkedLogProbFunction",
    _logprobs,
    [_LOGPROBS, (*_LOGPROBS, "support_ids", "score_ids")],
)
DIVERGENCE = Hook(
    ["trl.trainer.distillation_trainer", "trl.kernels.chunked_divergence"],  # the second in 1.15
    "ChunkedDivergenceFunction",
    _divergence,
    [_DIVERGENCE],
)
