"""Hard inputs and refusals of the losses that take another model's probabilities as data."""

import dataclasses
import math
import re

import pytest
import torch

import lossd
import lossd.torch
from cases import DTYPES, Case, relative_error
from draws import Draw, Sizes, draw
from plans import each_plan

KL, TVD = "FusedLinearKLDivLoss", "FusedCETVDLoss"
TOP_K, CENTERING = "FusedLinearTopKDistillationLoss", "FusedLinearScoreCenteringLoss"
SIZES = Sizes(2, 5, 24, 131)
STUDENT = ("student_input", "student_weight")


def confident(gap):
    """A student, and two models' logits, in which token 7 leads by `gap`. Products are exact."""
    source = Draw(0, SIZES)
    student, teacher = (source.matrix() / 2 for _ in range(2))
    student[:, 7], teacher[:, 7] = gap, gap + 1
    inputs = dict(zip(STUDENT, (torch.eye(len(student)), student.T.contiguous()), strict=True))
    return inputs, student, teacher


def assert_relatively_exact(case):
    """`check` has an absolute tolerance for values, which these are far below."""
    want = case.expected().outputs[-1].detach()
    for run, _ in each_plan(case):
        assert relative_error(case.check(run).outputs[-1].detach(), want) < 1e-4


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_kl_from_a_teacher_as_confident_as_the_student(dtype, device, route):
    inputs, _, teacher = confident(16)
    case = Case(KL, {}, inputs | {"target": teacher.softmax(-1)}, STUDENT)
    assert_relatively_exact(case.to(device, DTYPES[dtype]))


def test_total_variation_between_two_confident_models(device):
    _, student, teacher = confident(20)
    inputs = {"student_logits": student, "teacher_logits": teacher, "target": torch.full((10,), 7)}
    for upstream in [1.0, None], [None, 1.0]:
        case = Case(TVD, {}, inputs, ("student_logits",), upstream)
        assert_relatively_exact(case.to(device, torch.float32))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_top_k_whose_ids_hold_nearly_all_the_mass(beta, dtype, device, route):
    inputs, _, teacher = confident(22)
    top = teacher.double().log_softmax(-1).topk(3)
    inputs |= {"teacher_ids": top.indices, "teacher_logp": top.values.float()}
    case = Case(TOP_K, {"beta": beta, "reduction": "none"}, inputs, STUDENT)
    assert_relatively_exact(case.to(device, DTYPES[dtype]))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_top_k_of_the_whole_vocabulary_is_the_full_divergence(beta, device):
    full = draw("FusedLinearJSD", 1, SIZES).changed(jsd_beta=beta, temperature=0.7)
    full = full.to(device, torch.float32)

    def call(x):
        log_p = (x["teacher_input"] @ x["teacher_weight"].T / 0.7).log_softmax(-1).sort()
        loss = lossd.torch.FusedLinearTopKDistillationLoss(beta, temperature=0.7)
        return loss(*map(x.get, STUDENT), log_p.indices, log_p.values, x["shift_labels"])

    full.check(full.run(call))


@pytest.mark.parametrize("name", [TOP_K, CENTERING])
def test_of_a_repeated_id_the_first_value_counts(name):
    case = draw(name, 1, SIZES)
    ids, logp = (
        key for key in case.inputs if re.search("(teacher|topk)_", key) and "rest" not in key
    )
    longer = {
        ids: torch.cat([case.inputs[ids]] * 2, -1),
        logp: torch.cat([case.inputs[logp], case.inputs[logp] - 1], -1),
    }
    case.check(case.changed(**longer).run())


def test_a_thousand_ids_a_token(device):
    source = Draw(0, Sizes(2, 3, 24, 1500))
    student = source.model((*STUDENT, ""), source.flat, biased=False)
    top = source.matrix().log_softmax(-1).topk(1024)
    inputs = student | {"teacher_ids": top.indices, "teacher_logp": top.values}
    Case(TOP_K, {}, inputs, STUDENT).to(device, torch.bfloat16).check()


def test_kl_needs_its_target_again_only_to_recompute():
    case = dataclasses.replace(draw(KL, 0, SIZES), upstream=None)
    inputs = case.leaves() | {"target": case.inputs["target"].clone()}
    with lossd.torch.execution(plan="recompute"):
        loss = case.call(inputs)
    inputs["target"].zero_()
    with pytest.raises(lossd.Error, match="target: was changed"):
        loss.backward()


IDS = torch.zeros(2, 5, 3, dtype=torch.int64)
BEYOND = IDS.index_put(tuple(torch.tensor([[0], [2], [1]])), torch.tensor(131))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (KL, {"reduction": "none"}, "reduction: got 'none'"),
        (KL, {"temperature": 0}, "temperature: got 0"),
        (KL, {"target": torch.zeros(10, 130)}, "target.shape: got [10, 130]"),
        (KL, {"target": torch.zeros(9, 131)}, "target.shape: got [9, 131]"),
        (KL, {"target": torch.zeros(10, 131, dtype=torch.int64)}, "target.dtype: got int64"),
        (TVD, {"teacher_logits": torch.zeros(10, 130)}, "teacher_logits.shape: got [10, 130]"),
        (TVD, {"target": torch.full((10,), 131)}, "target[0]: got 131"),
        (TOP_K, {"beta": 1.5}, "beta: got 1.5"),
        (TOP_K, {"teacher_ids": BEYOND, "teacher_logp": -1.0 - IDS}, "ids[0, 2, 1]: got 131"),
        (TOP_K, {"teacher_ids": IDS - 2, "teacher_logp": -1.0 - IDS}, "ids[0, 0, 0]: got -2"),
        (TOP_K, {"teacher_ids": IDS, "teacher_logp": torch.zeros(2, 5)}, "teacher_logp.shape"),
        (CENTERING, {"attention_mask": None}, "attention_mask: got nothing"),
        (CENTERING, {"correction": 2.0}, "correction: got 2.0"),
        (CENTERING, {"correction": lossd.torch.ISCorrection(2, 1)}, "correction.low: got 2"),
        (CENTERING, {"correction": lossd.torch.ISCorrection(math.nan)}, "low: got nan"),
        (CENTERING, {"correction": lossd.torch.ISCorrection(sign="up")}, "sign: got 'up'"),
    ],
)
def test_refusals_name_their_cause(name, changes, message):
    with pytest.raises(lossd.InvalidArgumentError, match=re.escape(message)):
        draw(name, 0, SIZES).changed(**changes).run()
