"""Per-token statistics, for trainers that apply their own formula."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lossd.errors import InvalidArgumentError
from lossd.torch import _step
from lossd.torch._step import InputNames, Weight


@dataclasses.dataclass
class Logprobs:
    """Each field is shaped like the ids and 0 where masked, or None if it was not asked for."""

    logp: Tensor | None = None
    entropy: Tensor | None = None
    lse: Tensor | None = None
    is_top1: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None


class Divergence(NamedTuple):
    """Both are 0 where masked. Only `divergence` has a gradient."""

    divergence: Tensor
    entropy: Tensor


def logprobs(
    hidden: Tensor,
    weight: Weight,
    ids: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    outputs: Sequence[str] = ("logp",),
) -> Logprobs:
    """Scores `ids` [...] under the logits of `hidden` [..., H] and the head `weight` [V, H].

    The logits get the bias, the scale, the softcap and the temperature, in that order. Positions
    where `mask` is 0 are not computed. `outputs` names the fields of `Logprobs` to fill. They are
    float32, except for the bool `is_top1`, and `logp`, `entropy` and `lse` are differentiable.
    """
    outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if not outputs:
        raise InvalidArgumentError("outputs: got none, want at least one, such as 'logp'")
    options = {
        "temperature": temperature,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "outputs": outputs,
    }
    results, _ = _step.run(
        {"logprobs": options},
        {"hidden": hidden, "weight": weight, "ids": ids, "bias": bias, "mask": mask},
        [InputNames("hidden", "weight", "bias")],
        [name for name in ("logp", "entropy", "lse") if name in outputs],
    )
    return Logprobs(**results)


def divergence(
    student_hidden: Tensor,
    student_weight: Weight,
    teacher_hidden: Tensor,
    teacher_weight: Weight,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    mask: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
) -> Divergence:
    """Each token's Jensen-Shannon divergence from the teacher, and the student's entropy.

    `beta` 0 gives KL(teacher, student) and 1 gives KL(student, teacher). Each model's logits get
    its own bias, scale and softcap, then the temperature.
    """
    options = {
        "beta": beta,
        "temperature": temperature,
        "student_logit_scale": student_logit_scale,
        "student_softcap": student_softcap,
        "teacher_logit_scale": teacher_logit_scale,
        "teacher_softcap": teacher_softcap,
    }
    student = InputNames("student_hidden", "student_weight", "student_bias")
    teacher = InputNames("teacher_hidden", "teacher_weight", "teacher_bias")
    tensors = (
        student_hidden,
        student_weight,
        student_bias,
        teacher_hidden,
        teacher_weight,
        teacher_bias,
        mask,
    )
    inputs = dict(zip((*student, *teacher, "mask"), tensors, strict=True))
    results, _ = _step.run({"divergence": options}, inputs, [student, teacher], ["divergence"])
    return Divergence(**results)
