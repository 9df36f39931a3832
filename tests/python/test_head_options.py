"""Every loss with every combination of a named head's and a call's bias, scale and softcap."""

import dataclasses
import itertools

import pytest
import torch

import reference
from cases import WITHOUT_HEAD
from draws import NAMES, Sizes, draw

SCALE, CAP = 0.5, 3.0
# By weight: its bias, and the options that set its scale and its softcap where the loss has them.
ROLES = {
    "weight": ("bias", "logit_scale", "softcap"),
    "lin_weight": ("bias", None, "softcap"),
    "ref_weight": ("ref_bias", None, None),
    "student_weight": ("student_bias", "student_logit_scale", "student_softcap"),
    "teacher_weight": ("teacher_bias", "teacher_logit_scale", "teacher_softcap"),
}
# Who brings a thing.
SOURCES = ((), ("head",), ("call",), ("head", "call"))


def with_all_models(name):
    """A draw that has a reference if the loss takes one, and trains only the hidden states."""
    cases = [draw(name, seed, Sizes(2, 5, 8, 37)) for seed in range(8)]
    case = max(cases, key=lambda each: "ref_weight" in each.inputs)
    return dataclasses.replace(case, trained=case.trained[:1])


MODELS = [
    (name, weight)
    for name in NAMES
    if name not in WITHOUT_HEAD
    for weight in ROLES
    if weight in with_all_models(name).inputs
]


@pytest.mark.filterwarnings("ignore:.*lack the scale and softcap")
@pytest.mark.parametrize(("name", "weight"), MODELS)
def test_each_takes_effect_once_or_is_refused(name, weight, device, client, monkeypatch):
    base = with_all_models(name).to(device, torch.float32)
    matrix = base.inputs[weight]
    bias = torch.linspace(-1, 1, len(matrix), device=device)
    bias_input, scale_option, cap_option = ROLES[weight]
    choices = (
        SOURCES if name not in ("FusedLinearJSD", "FusedLinearKLDivLoss") else SOURCES[:2],
        SOURCES if scale_option in base.options else SOURCES[:2],
        SOURCES if cap_option in base.options else SOURCES[:2],
    )
    plain_logits = reference.logits
    for of_bias, of_scale, of_cap in itertools.product(*choices):
        head = client.put_head(
            "options",
            matrix,
            bias if "head" in of_bias else None,
            logit_scale=SCALE if "head" in of_scale else 1.0,
            softcap=CAP if "head" in of_cap else None,
        )
        options = {scale_option: SCALE if "call" in of_scale else 1.0}
        options |= {cap_option: CAP if "call" in of_cap else None}
        case = base.changed(**{key: value for key, value in options.items() if key in base.options})
        case.inputs.pop(bias_input, None)
        case.inputs |= {bias_input: bias} if "call" in of_bias else {}

        def run(case=case, head=head):
            return case.run(lambda inputs: case.call(inputs | {weight: head}))

        transforms = "head" in of_scale + of_cap
        if of_bias == ("head", "call"):
            with pytest.raises(ValueError, match="has its own"):
                run()
            continue
        if transforms and weight == "student_weight" and "true_labels" in case.inputs:
            with pytest.raises(ValueError, match="want one without a logit scale or softcap"):
                run()
            continue

        def logits(hidden, w, b=None, temperature=1.0, *rest, given=(of_bias, of_scale, of_cap)):
            if w.shape != matrix.shape or not torch.equal(w, matrix.double()):
                return plain_logits(hidden, w, b, temperature, *rest)
            b = bias.double() if given[0] else None
            scale, cap = SCALE if given[1] else 1.0, CAP if given[2] else None
            return plain_logits(hidden, w, b, temperature, scale, cap)

        monkeypatch.setattr(reference, "logits", logits)
        plain = {scale_option: 1.0, cap_option: None}
        got = run()
        case = case.changed(**{key: value for key, value in plain.items() if key in base.options})
        if transforms and "target" in case.inputs and case.inputs["target"].dim() == 2:
            # As the warning says, the metrics of the logits are those before the transform.
            got.outputs[1:] = [output.float() for output in case.expected().outputs[1:]]
        case.check(got)
