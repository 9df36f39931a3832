"""The plans for a workspace that cannot keep every row, and weights that are cast in slices."""

import dataclasses
import math

import pytest
import torch

import lossd
import lossd.torch
from cases import DTYPES, WITHOUT_HEAD, Run, flatten
from draws import NAMES, Draw, Sizes, draw, plain_logprobs
from plans import each_plan, forced

WITH_HEAD = [name for name in NAMES if name not in WITHOUT_HEAD]
TALL = Sizes(8, 150, 64, 1500)
WORKSPACES = [round(40_000 * 1.7**power) for power in range(10)]


def frozen(case):
    return dataclasses.replace(case, trained=case.trained[:1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [name for name in WITH_HEAD if not draw(name).scores_sets])
def test_a_frozen_head(name, dtype, device, route):
    for seed in range(3):
        case = frozen(draw(name, seed)).to(device, DTYPES[dtype])
        if "Entropy" not in name or not case.options["label_smoothing"]:
            with forced(case, "frozen_head", max_rows=4):
                case.check()


def test_a_frozen_head_recomputes_the_rows_that_do_not_fit(device, route):
    case = frozen(plain_logprobs(0, TALL, outputs=("logp", "lse")))
    live = Draw(1).normal(*TALL[:2]) > -0.5
    case = dataclasses.replace(case, upstream=[case.upstream[0] * live, 0.7 * live])
    with lossd.torch.execution(plan="frozen_head", workspace=200_000) as trace:
        case.to(device, torch.bfloat16).check()
    assert trace.backward[0].plan == "frozen_head"
    assert trace.backward[0].chunks > 1


def test_only_a_frozen_head_can_be_forced_to_that_plan(device):
    with (
        lossd.torch.execution(plan="frozen_head"),
        pytest.raises(ValueError, match="got FROZEN_HEAD, want one that suits"),
    ):
        plain_logprobs().to(device, torch.float32).run()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["dense", "few_gaps", "masked", "frozen"])
def test_every_workspace_gives_the_same_gradients(kind, dtype, device):
    case = plain_logprobs(0, TALL)
    if kind == "few_gaps":  # Finite rows stay in the tiles, with a factor of 0.
        case.upstream[0][::3, 17] = 0
    if kind == "masked":
        case = case.changed(mask=Draw(1).normal(*TALL[:2]) > -0.5)
    case = (frozen(case) if kind == "frozen" else case).to(device, DTYPES[dtype])
    plans = set()
    for workspace in WORKSPACES:
        with lossd.torch.execution(workspace=workspace) as trace:
            case.check()
        assert all(report.workspace_bytes <= workspace for report in trace.forward + trace.backward)
        plans.add(trace.forward[0].plan)
    assert {"recompute", "frozen_head" if kind == "frozen" else "keep_part"} <= plans


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_one_row_without_a_gradient_may_hold_anything(softcap, garbage, device):
    case = plain_logprobs(0, Sizes(2, 100, 16, 300), softcap=softcap).to(device, torch.bfloat16)
    case.upstream[0][1, 5] = 0
    case.inputs["hidden"][1, 5, 3] = garbage
    for run, _ in each_plan(case, max_rows=64, max_columns=64):
        case.inputs["hidden"][1, 5, 3] = 0
        case.check(Run([output.float() for output in case.expected().outputs], run.gradients))
        case.inputs["hidden"][1, 5, 3] = garbage


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_entropy_gradient_of_each_kind_of_row(dtype, device):
    """Rows from nearly uniform to certain, side by side. Each must be right by itself."""
    case = plain_logprobs(0, Sizes(1, 40, 32, 700), outputs=("logp", "entropy"))
    sharpness = 2.0 ** torch.arange(-7, 3).repeat(4)[:, None]
    of_logp = case.upstream[0] * (torch.arange(40) >= 20)
    case = dataclasses.replace(case, upstream=[of_logp, torch.ones(1, 40)])
    case = case.changed(hidden=case.inputs["hidden"] * sharpness).to(device, DTYPES[dtype])
    want = case.expected().gradients["hidden"]
    for run, _ in each_plan(case, max_rows=7, max_columns=256):
        case.check(run)
        errors = (run.gradients["hidden"] - want).norm(dim=-1) / want.norm(dim=-1)
        assert errors.max() < {"fp32": 2e-4, "bf16": 8e-3, "fp16": 2e-3}[dtype]


def test_row_chunks_bet_that_a_divergence_is_averaged(device, route):
    case = draw("divergence", 1).to(device, torch.float32)
    same = torch.full_like(case.upstream[0], 0.25)
    for upstream, plan in ((same, "row_chunks"), (case.upstream[0], "recompute")):
        with lossd.torch.execution(plan="row_chunks", max_rows=5) as trace:
            dataclasses.replace(case, upstream=[upstream]).check()
        assert (trace.forward[0].plan, trace.backward[0].plan) == ("row_chunks", plan)


def test_a_lost_bet_is_not_made_again(monkeypatch):
    monkeypatch.setenv("LOSSD_WORKSPACE", "6000001")  # an engine of its own
    case = draw("divergence", 1, Sizes(8, 400, 8, 500)).changed(mask=None)
    with lossd.torch.execution() as trace:
        case.run()
        case.run()
    assert trace.forward[0].plan == "row_chunks" != trace.forward[1].plan


@pytest.mark.parametrize("name", WITH_HEAD)
def test_a_weight_is_cast_in_slices_that_fit_the_workspace(name, device):
    case = draw(name, 1, Sizes(4, 30, 64, 2100)).to(device, torch.bfloat16)
    weights = [key for key in case.inputs if key.endswith("weight") and case.inputs[key].dim() == 2]

    def call(inputs):
        # The same numbers once they are cast, but not before.
        wide = {key: inputs[key].float() * (1 + 2**-10) for key in weights}
        return case.call(inputs | wide)

    for each in (case, frozen(case)):
        for workspace in (150_000, 500_000, 1_000_000, 8_000_000):
            with lossd.torch.execution(workspace=workspace) as trace:
                each.check(each.run(call))
            assert all(r.workspace_bytes <= workspace for r in trace.forward + trace.backward)


def test_scoring_between_the_passes_evicts_nothing(device):
    case = plain_logprobs(0, TALL).to(device, torch.bfloat16)
    inputs = case.leaves()
    with lossd.torch.execution(workspace=2_000_000) as trace:
        outputs = flatten(case.call(inputs))
        with torch.no_grad():
            case.call(inputs)
        case.scalar(outputs).backward()
    assert trace.forward[0].plan == trace.backward[0].plan == "keep_part"


@pytest.mark.parametrize("softcap", [None, 30.0, 500.0])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_log_probability_has_the_same_bits_however_it_is_batched(dtype, softcap, hopper):
    source = Draw(0, Sizes(1, 1500, 512, 70_001))
    x, w = (
        tensor.to(hopper, DTYPES[dtype])
        for tensor in source.model(("x", "w", ""), (1500,), biased=False).values()
    )
    x[::7] *= 40  # large enough for their logits to be refined
    ids = source.ids((1500,)).to(hopper)

    def logp(rows, hidden=False, head=None, **limits):
        weight = w if head is None else head.detach().requires_grad_()
        with lossd.torch.execution(**limits) as trace:
            out = lossd.torch.logprobs(
                x[rows].requires_grad_(hidden), weight, ids[rows], temperature=0.7, softcap=softcap
            )
        assert trace.forward[0].kernels == "hopper"
        return out.logp.detach()

    everything = torch.arange(1500, device=hopper)
    want = logp(everything)
    for rows in (everything, everything[:1], everything[700:1003], everything.flip(0)[::2]):
        assert torch.equal(logp(rows, max_rows=100), want[rows])
        assert torch.equal(logp(rows, True, plan="frozen_head", max_rows=256), want[rows])
        for plan in ("keep", "keep_part", "recompute"):
            assert torch.equal(logp(rows, True, w, plan=plan, max_columns=9000), want[rows])
        assert torch.equal(logp(rows, True, w.float(), workspace="32MiB"), want[rows])


@pytest.mark.parametrize("wide", [(), ("weight",), ("hidden", "weight")])
def test_fp32_on_tensor_cores(wide, gpu):
    case = plain_logprobs(0, Sizes(2, 300, 1100, 20_003)).to(gpu, torch.float32)
    for name in wide:  # The draws are bf16 values, which take fewer terms.
        case.inputs[name] *= 1 + 1e-3 * torch.randn_like(case.inputs[name])
    for plan in ("keep", "keep_part", "recompute"):
        with lossd.torch.execution(plan=plan, workspace="160MiB", max_columns=5000):
            case.check()


def test_the_largest_workspace_and_one_too_small_for_a_cast(device):
    case = plain_logprobs().to(device, torch.bfloat16)
    with lossd.torch.execution(workspace=2**63 - 1):
        case.check()
    with (
        lossd.torch.execution(workspace=400),
        pytest.raises(lossd.Error, match="workspace: got 400B, want at least"),
    ):
        case.changed(weight=case.inputs["weight"].float()).run()
