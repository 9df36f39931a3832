"""Random cases of every loss against the float64 reference."""

import dataclasses
import itertools

import pytest
import torch

import lossd.torch
from cases import DTYPES, GRADIENT_ERROR, WITHOUT_HEAD, relative_error
from draws import NAMES, Sizes, draw
from plans import PLANS, applies, forced

WITH_HEAD = [name for name in NAMES if name not in WITHOUT_HEAD]
SOFTMAX = [name for name in WITH_HEAD if not draw(name).distils]
# More for the losses with more options.
SEEDS = {
    "FusedLinearGRPOLoss": 24,
    "logprobs": 12,
    "FusedLinearDPOLoss": 12,
    "FusedLinearCrossEntropyLoss": 12,
    "FusedLinearScoreCenteringLoss": 10,
    "FusedLinearTopKDistillationLoss": 8,
}


def seeded(names):
    return [(name, seed) for name in names for seed in range(SEEDS.get(name, 5))]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "seed"), seeded(NAMES))
def test_every_plan_matches_float64(name, seed, dtype, device):
    case = draw(name, seed).to(device, DTYPES[dtype])
    for plan in PLANS:
        if applies(case, plan):
            with forced(case, plan, kernels="blas", max_rows=7 + seed, max_columns=21):
                case.check()


@pytest.mark.parametrize(("name", "seed"), seeded(NAMES))
def test_a_server_gives_the_same_bits_as_this_process(name, seed, device, shared_server):
    case = draw(name, 100 + seed).to(device, list(DTYPES.values())[seed % 3])
    here = case.run()
    with lossd.connect(shared_server(device).address):
        there = case.check()
    assert torch.equal(here.outputs[0], there.outputs[0])
    for key, gradient in here.gradients.items():
        assert torch.equal(gradient, there.gradients[key])


@pytest.mark.parametrize(("name", "seed"), seeded(SOFTMAX))
def test_fused_kernels_match_float64_over_ragged_tiles(name, seed, hopper):
    sizes = Sizes(50 + 4 * seed, 13, 136 + 8 * seed, 1025 + 101 * seed)
    case = draw(name, seed, sizes).to(hopper, torch.bfloat16)
    for plan in PLANS:
        if applies(case, plan):
            with forced(case, plan, "fused", max_rows=290 + seed, max_columns=300 + seed) as trace:
                case.check()
            assert {report.kernels for report in trace.forward + trace.backward} == {"hopper"}


@pytest.mark.parametrize("width", [64, 192, 200, 256, 264, 520])
def test_fused_kernels_match_float64_at_depths_around_that_of_their_ring(width, hopper):
    """From four steps of 64 on, the warpgroups wait for each other. Each block has many tiles."""
    case = draw("logprobs", width, Sizes(2, 300, width, 60_001)).to(hopper, torch.bfloat16)
    with lossd.torch.execution(plan="recompute", kernels="fused"):
        case.check()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("vocab", [33_000, 50_257])
@pytest.mark.parametrize("name", NAMES)
def test_wide_rows_match_float64(name, vocab, dtype, device):
    draw(name, vocab, Sizes(2, 5, 16, vocab)).to(device, DTYPES[dtype]).check()


@pytest.mark.parametrize("name", WITH_HEAD)
def test_results_depend_on_the_workspace_only_by_rounding(name, device):
    case = draw(name, 3, Sizes(6, 50, 40, 1003)).to(device, torch.float32)
    roomy = case.check()
    plans = set()
    for workspace in (12_000, 40_000, 150_000, 600_000, 1_500_000, 10_000_000):
        with lossd.torch.execution(workspace=workspace) as trace:
            tight = case.check()
        assert all(report.workspace_bytes <= workspace for report in trace.forward + trace.backward)
        plans.add(trace.forward[0].plan)
        for key, gradient in roomy.gradients.items():
            assert (
                relative_error(tight.gradients[key], gradient.double())
                < GRADIENT_ERROR[torch.float32]
            )
    assert "recompute" in plans
    assert "keep" in plans or not applies(case, "keep")


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    "name", ["FusedLinearGRPOLoss", "FusedLinearORPOLoss", "FusedLinearJSDLoss"]
)
def test_each_subset_of_gradients(name, plan, device, route):
    case = next(case for seed in itertools.count() if len((case := draw(name, seed)).trained) == 3)
    for size in range(1, 4):
        for trained in itertools.combinations(case.trained, size):
            with forced(case, plan, max_rows=11):
                dataclasses.replace(case, trained=trained).to(device, torch.float32).check()


@pytest.mark.parametrize("name", NAMES)
def test_reruns_give_the_same_bits(name, device):
    case = draw(name, 1, Sizes(4, 80, 64, 3001)).to(device, torch.bfloat16)
    first, second = case.run(), case.run()
    assert all(map(torch.equal, first.outputs, second.outputs))
    assert all(map(torch.equal, first.gradients.values(), second.gradients.values()))


@pytest.mark.parametrize("sizes", [Sizes(2, 2, 1, 2), Sizes(2, 3, 8, 3), Sizes(2, 2, 3, 9)])
@pytest.mark.parametrize("name", [name for name in NAMES if "Cosine" not in name])
def test_tiny_heads(name, sizes, device):
    draw(name, 2, sizes).to(device, torch.float32).check()
