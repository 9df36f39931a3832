"""A head with an adapter gives what the head with both side by side gives."""

import dataclasses

import pytest
import torch

import lossd
import sets
from cases import DTYPES, WITHOUT_HEAD
from conftest import needs_gpu
from draws import NAMES, Sizes, draw
from lossd.torch import Adapted, backward_mode, execution, logprobs
from plans import PLANS, applies, forced
from servers import Server, devices

WITH_HEAD = [name for name in NAMES if name not in WITHOUT_HEAD]
TYPES = list(DTYPES.values())
WEIGHTS = ("weight", "lin_weight", "ref_weight", "student_weight", "teacher_weight")


def split(inputs, rank):
    """The last columns of each head become its adapter. Autograd joins their gradients again."""
    return inputs | {
        name: Adapted(inputs[name][:, :-rank], inputs[name][:, -rank:])
        for name in WEIGHTS
        if inputs.get(name) is not None
    }


def check(case, rank):
    case.check(case.run(lambda inputs: case.call(split(inputs, rank))))


def check_under_each_plan(case, rank, **limits):
    for plan in PLANS:
        if applies(case, plan):
            with forced(case, plan, **limits):
                check(case, rank)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", WITH_HEAD)
def test_every_loss_matches_float64_under_every_plan(name, seed, device):
    case = draw(name, seed).to(device, TYPES[seed])
    check_under_each_plan(case, 1 + 2 * seed, kernels="blas", max_rows=7, max_columns=21)


@pytest.mark.parametrize(("width", "rank"), [(136, 8), (192, 64), (200, 72)])
@pytest.mark.parametrize("name", ["logprobs", "FusedLinearCrossEntropyLoss", "FusedLinearCPOLoss"])
def test_fused_kernels_match_float64(name, width, rank, hopper):
    case = draw(name, rank, Sizes(50, 13, width, 1301)).to(hopper, TYPES[1 + (rank == 72)])
    check_under_each_plan(case, rank, kernels="fused", max_rows=290, max_columns=300)


@pytest.fixture(
    scope="module",
    params=[("cpu", 1), ("cpu", 3), pytest.param(("cuda", 2), marks=needs_gpu)],
    ids=lambda group: "{}-{}".format(*group),
)
def server(request):
    with Server("--max-tokens", "64", device=devices(*request.param)) as running:
        running.device = request.param[0]
        yield running


@pytest.mark.parametrize("name", WITH_HEAD)
def test_a_server_matches_float64(name, server):
    case = draw(name, 5, Sizes(4, 7, 24, 203)).to(server.device, torch.float32)
    with lossd.connect(server.address):
        check_under_each_plan(case, 8, max_rows=7, max_columns=21)


class AdaptedSets(sets.SetCase):
    def call(self, inputs):
        return logprobs(**split(inputs, 8))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("features", [("support_ids",), ("top_k",), sets.FEATURES], ids="+".join)
def test_sets_of_tokens_match_float64(features, seed, device):
    case = sets.draw(features, seed, device, TYPES[seed], width=72, vocab=(301, 12_007)[seed > 0])
    AdaptedSets(**vars(case)).check()


def parts(device, dtype=torch.bfloat16, scale=1.0):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 80, generator=generator) for rows in (300, 1003))
    ids = torch.randint(1003, (300,), generator=generator)
    return hidden.to(device, dtype), (weight * scale / 3).to(device, dtype), ids.to(device)


def test_large_logits_are_refined_with_the_adapter_too(device):
    hidden, weight, ids = parts(device, scale=200)
    z = hidden.double() @ weight.double().T
    ids = z.topk(2).indices[:, 1]
    got = logprobs(hidden, Adapted(weight[:, :64], weight[:, 64:]), ids).logp
    assert (got - z.log_softmax(-1).gather(1, ids[:, None])[:, 0]).abs().max() < 1e-3


@pytest.mark.parametrize("trains_adapter", [False, True])
def test_a_frozen_named_head_takes_an_fp32_adapter(trains_adapter, client, device):
    hidden, weight, ids = parts(device)
    case = draw("logprobs").changed(hidden=hidden, weight=weight, ids=ids)
    case = dataclasses.replace(
        case, options={}, inputs={name: case.inputs[name] for name in ("hidden", "weight", "ids")}
    )
    case.trained, case.upstream = ("hidden", "weight"), [torch.linspace(-1, 1, 300).to(device)]
    want = case.expected()

    head = client.put_head("adapted", weight[:, :64])
    adapter = weight[:, 64:].float().requires_grad_(trains_adapter)
    with execution(plan="auto" if trains_adapter else "frozen_head"):
        got = logprobs(hidden.requires_grad_(), Adapted(head, adapter), ids).logp
    got.backward(case.upstream[0])
    client.drop_head("adapted")
    pairs = [(got, want.outputs[0]), (hidden.grad, want.gradients["hidden"])]
    pairs += [(adapter.grad, want.gradients["weight"][:, 64:])] * trains_adapter
    for ours, theirs in pairs:
        assert (ours - theirs).norm() < 5e-3 * theirs.norm()


def test_a_sampled_step_is_exact_and_says_so(device, monkeypatch):
    monkeypatch.setattr(lossd.torch.sampling, "_warned", set())
    with backward_mode("sampled"), pytest.warns(lossd.LossdWarning, match="adapter"):
        check(draw("FusedLinearGRPOLoss").to(device, torch.float32), 3)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (
            (50, 3),
            r"hidden.shape\[-1\]: got 12, want 11, the columns of weight and of ",
        ),
        ((49, 4), r"weight_adapter.shape: got \[49, 4\], want \[50, 4\]"),
        ((50,), "weight_adapter.shape: .* want 2 dimensions"),
    ],
)
def test_an_adapter_of_another_shape_is_refused(shape, message):
    head = Adapted(torch.randn(50, 8), torch.randn(shape))
    with pytest.raises(lossd.InvalidArgumentError, match=message):
        logprobs(torch.randn(3, 12), head, torch.zeros(3, dtype=torch.int64))
