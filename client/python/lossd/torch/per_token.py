"""Per-token statistics, for trainers that apply their own formula."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from lossd import _tensors
from lossd.errors import InvalidArgumentError, LossdWarning
from lossd.torch import _derivatives, _dispatch, _vocab_group
from lossd.torch._step import InputNames, Weight

_DIFFERENTIABLE = ("logp", "entropy", "lse", "score_logp", "rest_logp", "top_logp")


@dataclasses.dataclass
class Logprobs:
    """Each field is 0 where masked, or None if it was not asked for.

    `score_logp`, `top_ids` and `top_logp` have one dimension more than the ids, and the others
    have their shape.
    """

    logp: Tensor | None = None
    entropy: Tensor | None = None
    lse: Tensor | None = None
    is_top1: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    score_logp: Tensor | None = None
    rest_logp: Tensor | None = None
    top_ids: Tensor | None = None
    top_logp: Tensor | None = None


class Divergence(NamedTuple):
    """Both are 0 where masked. Only `divergence` has a gradient."""

    divergence: Tensor
    entropy: Tensor


def _for_each_token(temperature: Tensor, ids: Tensor) -> Tensor:
    _derivatives.refuse_trainable_options({"temperature": temperature})
    shape = _tensors.check("ids", ids).shape
    try:
        return temperature.detach().broadcast_to(shape)
    except RuntimeError:
        raise InvalidArgumentError(
            f"temperature.shape: got {list(temperature.shape)}, want one that broadcasts to that "
            f"of ids, {list(shape)}"
        ) from None


def logprobs(
    hidden: Tensor,
    weight: Weight,
    ids: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    outputs: Sequence[str] = ("logp",),
    *,
    score_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    top_k: int | None = None,
    vocab_group: ProcessGroup | None = None,
) -> Logprobs:
    """Scores `ids` [...] under the logits of `hidden` [..., H] and the head `weight` [V, H].

    The logits get the bias, the scale, the softcap and the temperature, in that order. Positions
    where `mask` is 0 are not computed. `outputs` names the fields of `Logprobs` to fill. They are
    float32, except for the bool `is_top1` and the int64 `top_ids`. `entropy`, `lse` and all
    log-probabilities are differentiable.

    Args:
        temperature: a number, or a constant tensor that broadcasts to `ids`.
        score_ids: [..., K], in which -1 pads and ids may repeat. Gives `score_logp`, which is 0 at
            padding. `outputs` may then name `rest_logp`, the log of the probability outside them.
        support_ids: [..., S], likewise. `logp`, `score_logp` and `rest_logp` are normalised over
            these ids alone, which must hold the token's own. A row of padding means no support.
        top_k: gives so many of the whole vocabulary's likeliest `top_ids`, and their `top_logp`.
            The likeliest come first, and the lowest id first among equals.
        vocab_group: `weight` and `bias` are this rank's rows of a head that is sharded over it. All
            ranks get whole outputs and the whole hidden gradient. See docs/tensor-parallel.md.
    """
    with _vocab_group.failing_together(vocab_group):
        outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        if not outputs:
            raise InvalidArgumentError("outputs: got none, want at least one, such as 'logp'")
        # These come with their argument, whether or not they are named.
        implied = ["score_logp"] * (score_ids is not None) + ["top_ids", "top_logp"] * bool(top_k)
        temperatures = None
        if isinstance(temperature, Tensor) and temperature.numel() != 1:
            temperatures, temperature = _for_each_token(temperature, ids), 1.0
    options = {
        "temperature": temperature,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "outputs": [name for name in outputs if name not in implied],
        "top_k": top_k,
    }
    inputs = {
        "hidden": hidden,
        "weight": weight,
        "ids": ids,
        "bias": bias,
        "mask": mask,
        "temperatures": temperatures,
        "score_ids": score_ids,
        "support_ids": support_ids,
    }
    results, _ = _dispatch.run(
        {"logprobs": options},
        inputs,
        [InputNames("hidden", "weight", "bias")],
        [name for name in _DIFFERENTIABLE if name in outputs or name in implied],
        vocab_group,
    )
    results = {name: out for name, out in results.items() if name in outputs or name in implied}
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
    vocab_group: ProcessGroup | None = None,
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
    results, messages = _dispatch.run(
        {"divergence": options}, inputs, [student, teacher], ["divergence"], vocab_group
    )
    for message in messages:
        warnings.warn(f"divergence: {message}", LossdWarning, stacklevel=2)
    return Divergence(**results)
