"""Losses on a sharded server: 2 and 3 Gloo ranks, and 2 NCCL ranks on one GPU or two."""

import contextlib
import functools

import pytest
import torch
from safetensors.torch import save_file

import lossd
import lossd.torch
import test_accumulate
import test_conformance
import test_fp8
import test_heads
import test_numerics
import test_sampling
from cases import DTYPES, assert_close
from conftest import needs_gpu
from draws import Sizes, draw, plain_logprobs
from plans import each_plan
from servers import Server, devices
from test_conformance import CASES, compare
from test_properties import SOFTMAX, WITH_HEAD

pytestmark = pytest.mark.filterwarnings("ignore:.*(padded with zeros|num_items_in_batch. unread)")


@pytest.fixture(
    scope="module",
    params=[("cpu", 2), ("cpu", 3), pytest.param(("cuda", 2), marks=needs_gpu)],
    ids=lambda group: "{}-{}".format(*group),
)
def group(request):
    device, ranks = request.param
    with Server(device=devices(device, ranks)) as server:
        server.device, server.ranks = device, ranks
        yield server
        assert server.stop() == 0


@pytest.fixture
def device(group):
    return group.device


@pytest.fixture
def shared_server(group):
    return lambda device: group


@pytest.fixture(autouse=True)
def route(client):
    return client


def borrowed(module, *names):
    """These tests of an unsharded server also run here, with this file's fixtures."""
    prefix = module.__name__
    globals().update({f"{prefix}_{name}": getattr(module, f"test_{name}") for name in names})


borrowed(
    test_numerics,
    "everything_masked_gives_finite_results_and_zero_gradients",
    "no_positions_at_all",
    "a_nan_row_does_not_reach_the_other_rows",
    "fp16_gradients_are_scaled_before_they_are_rounded",
    "targets_far_below_or_above_the_other_logits",
    "a_bias_can_ban_tokens",
    "a_tie_goes_to_the_lowest_id",
    "a_wider_teacher",
    "a_banned_target_has_a_log_probability_of_minus_infinity",
)
borrowed(
    test_heads,
    "a_handle_goes_wherever_a_weight_goes",
    "a_head_is_converted_as_a_weight_would_be",
    "a_teacher_uses_its_own_scale_and_softcap",
)
borrowed(test_accumulate, "the_weight_and_its_gradient_each_travel_once", "the_sum_is_rounded_once")
borrowed(test_conformance, "every_transport")
borrowed(
    test_sampling,
    "conformance_when_every_entry_is_kept",
    "the_estimate_is_within_a_factor_of_two",
    "entries_are_counted_and_outputs_stay_exact",
    "draws_follow_the_seed_and_the_call_number",
    "a_second_backward_draws_the_same",
    "entries_travel_in_place_of_the_weights_gradient",
    "sums_on_the_server",
    "a_nan_row_shows_and_spares_the_other_rows",
    "nan_rows_without_a_gradient_spare_the_estimate",
    "no_gradient_and_no_rows",
    "what_cannot_be_served_runs_exact_and_says_so_once",
)
borrowed(
    test_fp8,
    "conformance",
    "the_estimate_is_within_a_factor_of_two",
    "a_second_backward_is_in_fp8_too",
    "a_noisy_step_gets_more_exact_entries",
    "entries_are_counted",
    "nan_and_infinity_reach_the_result_as_in_the_exact_mode",
    "no_gradient_and_no_rows",
    "sums_on_the_server",
    "what_cannot_be_served_runs_exact_and_says_so_once",
)
unwarned = test_sampling.unwarned


def test_sampled_gradients_are_unbiased(device):
    test_sampling.test_the_mean_over_seeds_approaches_the_exact_gradient({"entropy": True}, device)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_conformance_under_each_plan(name, dtype, device):
    case, outputs, gradients = CASES[name]
    for run, _ in each_plan(case.to(device, DTYPES[dtype]), max_rows=7, max_columns=4):
        compare(run, outputs, gradients, dtype)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", WITH_HEAD)
def test_random_options_match_float64(name, seed, device):
    case = draw(name, seed).to(device, list(DTYPES.values())[seed])
    for run, _ in each_plan(case, "blas", max_rows=29, max_columns=9):
        case.check(run)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", SOFTMAX)
def test_fused_kernels_match_float64(name, seed, device):
    if device == "cpu" or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    case = draw(name, seed, Sizes(50, 13, 136, 1025 + 202 * seed)).to(device, torch.bfloat16)
    for run, trace in each_plan(case, "fused", max_rows=290, max_columns=200):
        case.check(run)
        assert {report.kernels for report in trace.forward + trace.backward} == {"hopper"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [3, 4, 131])
def test_every_row_of_every_slice_as_the_target(vocab, dtype, device):
    outputs = ("logp", "entropy", "lse", "is_top1", "mean_logits", "log_sum_sq_probs")
    case = plain_logprobs(0, Sizes(2, 131, 24, vocab), outputs=outputs)
    case = case.changed(ids=torch.arange(262).view(2, -1) % vocab).to(device, DTYPES[dtype])
    for run, _ in each_plan(case, max_rows=100, max_columns=16):
        case.check(run)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_large_logits_whose_target_and_rival_are_on_different_ranks(dtype, device):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(600, 4096, generator=generator) / 64
    ids = torch.arange(0, 600, 25)
    hidden = 100 * (weight[ids] + weight[ids.flip(0)])
    hidden, weight = (each.to(device, DTYPES[dtype]) for each in (hidden, weight))
    want = (hidden.double() @ weight.double().T).log_softmax(-1)[range(len(ids)), ids]
    got = lossd.torch.logprobs(hidden, weight, ids.to(device)).logp
    assert_close(got, want, rtol=0, atol=5e-4)


def test_tensors_of_several_pieces(device, forced_client):
    """The hidden states are broadcast, and the weight is sent, in more than one."""
    draw("FusedLinearCrossEntropyLoss", 0, Sizes(2, 4500, 1001, 67)).to(
        device, torch.float32
    ).check()
    plain_logprobs(0, Sizes(2, 3, 333, 9001)).to(device, torch.bfloat16).check()


@pytest.mark.parametrize("width", [1, 3, 8])
@pytest.mark.parametrize("vocab", [3, 5, 11])
def test_a_weight_has_the_same_id_wherever_it_is_cut(vocab, width, device, client):
    """The server refuses a weight whose hash differs from the client's."""
    weight = torch.randn(vocab, width).to(device, torch.bfloat16)
    assert client.put_head("cut", weight).shape == (vocab, width)


def test_fewer_rows_than_ranks_are_refused(group, device, client):
    weight = torch.ones(group.ranks - 1, 8, device=device)
    call = functools.partial(lossd.torch.logprobs, weight[:1], ids=torch.zeros(1).long().to(device))
    with pytest.raises(ValueError, match=f"a row for each of the server's {group.ranks} ranks"):
        call(weight=weight)
    assert_close(call(weight=torch.ones(4, 8, device=device)).logp, -torch.tensor([4.0]).log())


def test_bad_input_fails_its_call_alone(device):
    case = plain_logprobs().to(device, torch.float32)
    with pytest.raises(ValueError, match=r"ids\[0, 0\]: got 131, want a token id in \[0, 131\)$"):
        case.changed(ids=torch.full_like(case.inputs["ids"], 131)).run()
    with (
        pytest.raises(lossd.Error, match="workspace: got"),
        lossd.torch.execution(workspace=10),
    ):
        case.run()
    case.check()


def test_reruns_give_the_same_bits(device):
    case = draw("FusedLinearGRPOLoss", 1, Sizes(4, 80, 64, 3001)).to(device, torch.bfloat16)
    first, second = case.run(), case.run()
    assert all(map(torch.equal, first.outputs, second.outputs))
    assert all(map(torch.equal, first.gradients.values(), second.gradients.values()))


def test_logits_never_cross_a_link(group, device, client):
    def traffic():
        return {each["name"]: each["bytes"] for each in client.status()["collectives"]}

    tokens, width = 100, 64
    head = client.put_head("wide", torch.randn(20_000, width, device=device))
    hidden = torch.randn(tokens, width, device=device, requires_grad=True)
    before = traffic()
    lossd.torch.logprobs(hidden, head, torch.arange(tokens, device=device)).logp.sum().backward()
    moved = {name: count - before.get(name, 0) for name, count in traffic().items()}
    assert moved.pop("all_gather") == 32 * tokens * group.ranks
    assert moved.pop("reduce") == hidden.nbytes
    assert hidden.nbytes < moved.pop("broadcast") < 1.1 * hidden.nbytes
    assert not any(moved.values())
    assert len(client.status()["ranks"]) == group.ranks


def test_a_checkpoint_and_steps_that_evict_each_other(group, device, tmp_path):
    case = plain_logprobs(0, Sizes(4, 9, 24, 1001)).changed(bias=torch.randn(1001))
    case = case.to(device, torch.float32)
    weight, bias = case.inputs["weight"], case.inputs["bias"]
    save_file({"lm_head.weight": weight, "lm_head.bias": bias}, tmp_path / "model.safetensors")
    flags = (f"--head=model={tmp_path}", "--workspace=200KiB")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(*flags, device=devices(device, group.ranks)))
        head = stack.enter_context(lossd.connect(server.address)).head("model")
        trace = stack.enter_context(lossd.torch.execution())
        hidden = case.inputs["hidden"].detach().requires_grad_()
        logps = [lossd.torch.logprobs(hidden, head, case.inputs["ids"]).logp for _ in range(5)]
        (sum(logps) * case.upstream[0]).sum().backward()
    assert {report.plan for report in trace.backward} == {"keep", "recompute"}
    assert_close(hidden.grad, 5 * case.expected().gradients["hidden"])
