"""The sampled backward pass: unbiased, repeatable, and honest about what it trades."""

import contextlib
import dataclasses
import math
import signal
import threading
import warnings

import pytest
import torch

import lossd
import lossd.torch
import reference
from cases import DTYPES, Case, Run, flatten, relative_error
from draws import Draw, Sizes, draw, plain_logprobs
from lossd.torch import backward_mode, last_sampling
from scrapes import Watched
from servers import Server
from test_conformance import CASES, compare
from test_properties import SOFTMAX, seeded
from test_real_model import RECORDED

pytestmark = pytest.mark.filterwarnings("ignore:.*(padded with zeros|num_items_in_batch. unread)")
SAMPLED = [name for name in SOFTMAX if not draw(name).scores_sets]
EVERYTHING = 2.0**-60  # a threshold that leaves nothing to chance


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr(lossd.torch.sampling, "_warned", set())


@contextlib.contextmanager
def sampled(threshold=2.0**-12, seed=0, plan="sampled", **limits):
    """Checks that every step with a gradient went that way."""
    with (
        backward_mode("sampled", threshold, seed),
        lossd.torch.execution(plan=plan, **limits) as trace,
    ):
        yield trace
    assert {report.plan for report in trace.backward if report.rows} <= {"sampled"}


def peaked(rows=96, width=64, vocab=2003, spread=6.0, seed=0, entropy=False, **options):
    """Logits of that spread, and targets drawn from them."""
    source = Draw(seed, Sizes(1, rows, width, vocab))
    hidden, bias = source.normal(rows, width), source.normal(vocab, scale=0.5)
    weight = source.normal(vocab, width, scale=spread / width**0.5)
    chances = (hidden @ weight.T + bias).softmax(-1)
    ids = torch.multinomial(chances, 1, generator=source.generator)[:, 0]
    inputs = {"hidden": hidden, "weight": weight, "bias": bias, "ids": ids, "mask": None}
    upstream = [source.normal(rows) for _ in range(1 + entropy)]
    options["outputs"] = ("logp", "entropy")
    return Case("logprobs", options, inputs, ("hidden", "weight", "bias"), upstream)


def worst_error(run, want):
    return max(relative_error(run.gradients[name], want.gradients[name]) for name in want.gradients)


def same(first, second):
    return all(map(torch.equal, first.gradients.values(), second.gradients.values()))


def servable(case):
    smooths = "Entropy" in case.name and case.options.get("label_smoothing")
    return case.name in SAMPLED and not smooths


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_conformance_when_every_entry_is_kept(dtype, device, route):
    for case, outputs, gradients in CASES.values():
        if servable(case):
            with sampled(EVERYTHING, max_rows=5):
                run = case.to(device, DTYPES[dtype]).run()
            compare(run, outputs, gradients, dtype)


@pytest.mark.parametrize(("name", "seed"), seeded(SAMPLED))
def test_random_options_match_float64_when_every_entry_is_kept(name, seed, device):
    case = draw(name, seed).to(device, list(DTYPES.values())[seed % 3])
    case = case if servable(case) else case.changed(label_smoothing=0.0)
    with sampled(EVERYTHING, max_rows=7 + seed):
        case.check()


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name in SAMPLED for seed in range(2)])
def test_the_fused_kernels_over_ragged_tiles(name, seed, hopper):
    case = draw(name, seed, Sizes(50, 13, 136 + 520 * seed, 1025 + 101 * seed))
    case = (case if servable(case) else case.changed(label_smoothing=0.0)).to(
        hopper, torch.bfloat16
    )
    with sampled(EVERYTHING, kernels="fused", max_rows=290) as trace:
        case.check()
    assert {report.kernels for report in trace.forward} == {"hopper"}


def converges(gradients, want):
    """Whether means of 16 and of all 256 draws err as 1 / sqrt(draws)."""
    misses = torch.stack(gradients).double() - want

    def error(draws):
        return misses.unflatten(0, (-1, draws)).mean(1).square().mean().sqrt()

    return all(0.6 < error(draws) * math.sqrt(draws) / error(1) < 1.5 for draws in (16, 256))


@pytest.mark.parametrize(
    "options",
    [{}, {"entropy": True}, {"entropy": True, "softcap": 30.0, "temperature": 0.8}],
    ids=["plain", "entropy", "softcap"],
)
def test_the_mean_over_seeds_approaches_the_exact_gradient(options, device):
    case = peaked(rows=48, width=32, vocab=701, spread=4.0, **options).to(device, torch.float32)
    runs = []
    for seed in range(256):
        with sampled(2.0**-6, seed):
            runs.append(case.run())
    want = case.expected()
    assert worst_error(runs[0], want) > 1e-2
    for name, exact in want.gradients.items():
        assert converges([run.gradients[name] for run in runs], exact), name


@pytest.mark.parametrize("noise", [0, 1])
def test_truncation_fails_that_test(noise):
    case = peaked(rows=48, width=32, vocab=701, spread=4.0)
    hidden, weight, bias, ids, _ = case.inputs.values()
    p = reference.logits(hidden, weight, bias).double().softmax(-1)
    rows = torch.nn.functional.one_hot(ids, len(weight)) - p * (p >= 2.0**-6)
    truncated = (case.upstream[0][:, None] * rows) @ weight.double()
    want = case.expected().gradients["hidden"]
    size = noise * 3 * (truncated - want).std()
    assert not converges([truncated + size * torch.randn_like(want) for _ in range(256)], want)


def real_rows():
    inputs = {name: RECORDED[name] for name in ("hidden", "weight", "ids", "mask")}
    upstream = [RECORDED["advantages"][:, None] * RECORDED["mask"]]
    return Case("logprobs", {}, inputs, ("hidden", "weight"), upstream)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("threshold", [2.0**-6, 2.0**-9, 2.0**-12])
@pytest.mark.parametrize("rows", [peaked, real_rows, lambda: peaked(entropy=True)])
def test_the_estimate_is_within_a_factor_of_two(rows, threshold, dtype, device):
    case = rows().to(device, DTYPES[dtype])
    for trained in (case.trained, ("hidden",), ("weight",)):
        part = dataclasses.replace(case, trained=trained)
        with sampled(threshold):
            run = part.run()
        assert 0.5 < last_sampling().relative_error / worst_error(run, part.expected()) < 2


def test_entries_are_counted_and_outputs_stay_exact(device, route):
    case = peaked().to(device, torch.float32)
    exact = case.check()
    assert last_sampling() is None
    with sampled(2.0**-8):
        run = case.run()
    for got, want in zip(run.outputs, exact.outputs, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-5)

    hidden, weight, bias, ids, _ = case.inputs.values()
    p = reference.logits(hidden, weight, bias).softmax(-1).scatter(1, ids[:, None], 0)
    thresholds = (p.sum(1, keepdim=True) / 16).clamp(max=2.0**-8)
    want = 1 + (p / thresholds).clamp(max=1).sum(1).mean()
    assert last_sampling().entries_per_row == pytest.approx(float(want), abs=0.25)


def test_the_targets_term_is_exact(device):
    case = peaked(rows=1, spread=2.0).to(device, torch.float32)
    with sampled(1.0):
        got = case.run().gradients["bias"]
    target, want = case.inputs["ids"][0], case.expected().gradients["bias"]
    assert got.count_nonzero() <= 18
    assert float(got[target]) == pytest.approx(float(want[target]), rel=1e-5)


@pytest.mark.parametrize(("rows", "vocab"), [(900, 5001), (40, 140_001)])
def test_wide_rows_and_a_token_that_many_rows_have(rows, vocab, device):
    case = peaked(rows, width=24, vocab=vocab, spread=9.0)
    case.inputs["ids"][::3] = vocab - 1
    case = case.to(device, torch.bfloat16)
    with sampled(2.0**-14):
        first = case.check()
    with sampled(2.0**-14):
        assert same(first, case.run())


def test_draws_follow_the_seed_and_the_call_number(device, route):
    case = peaked().to(device, torch.float32)
    with sampled(seed=7):
        first, second = case.run(), case.run()
    with sampled(seed=7):
        with torch.no_grad():
            case.call(case.inputs)
        assert same(first, case.run())
        assert same(second, case.run())
    with sampled(seed=-7):
        assert not same(first, case.run())
    assert not same(first, second)
    with sampled(seed=None):
        unseeded = case.run()
    with sampled(seed=None):
        assert not same(unseeded, case.run())


def test_a_submitted_step_draws_by_when_it_was_submitted():
    case = peaked()
    with sampled():
        want = [case.run(), case.run()]
    overtaken = threading.Event()

    def late():
        assert overtaken.wait(60)
        return case.run(), case.run()

    with sampled():
        pending = lossd.torch.submit(late)
        second = case.run()
        overtaken.set()
        first, third = pending.result()
    assert all(map(same, want, (first, second)))
    assert not any(same(third, each) for each in want)


def test_a_second_backward_draws_the_same(device, route):
    case = peaked().to(device, torch.float32)
    inputs = case.leaves()
    with sampled():
        loss = case.scalar(flatten(case.call(inputs)))
    trained = [inputs[name] for name in case.trained]
    first = torch.autograd.grad(loss, trained, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, trained)))
    assert last_sampling() is not None


def test_a_retry_after_a_restart_draws_the_same(device, tmp_path):
    address = f"unix:{tmp_path}/socket"
    case = peaked().to(device, torch.float32)
    with sampled():
        want = case.run()
    inputs = case.leaves()
    with Server(device=device, listen=address) as first, lossd.connect(address):
        with sampled():
            outputs = flatten(case.call(inputs))
        first.stop(signal.SIGKILL)
        with Server(device=device, listen=address):
            case.scalar(outputs).backward()
    assert same(want, Run(outputs, {name: inputs[name].grad for name in case.trained}))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_entries_travel_in_place_of_the_weights_gradient(dtype, device, forced_client):
    case = peaked(vocab=16_001).changed(mask=torch.arange(96) % 5 != 0).to(device, DTYPES[dtype])
    received = []
    for mode in (contextlib.nullcontext, sampled):
        before = forced_client.traffic[1]
        with mode():
            run = case.run()
        received.append(forced_client.traffic[1] - before)
    error = worst_error(run, case.expected())
    assert error < 1e-2
    assert 0.5 < last_sampling().relative_error / error < 2
    assert received[1] < received[0] / 5


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_server_gives_the_same_bits(dtype, device, shared_server):
    case = peaked().changed(mask=torch.arange(96) % 5 != 0).to(device, DTYPES[dtype])
    with sampled():
        here = case.run()
    with sampled(), lossd.connect(shared_server(device).address):
        assert same(here, case.run())


def test_sums_on_the_server(device, client):
    case = peaked().to(device, torch.float32)
    inputs = case.leaves()
    with sampled(EVERYTHING):
        with client.accumulate(inputs["weight"]):
            case.scalar(flatten(case.call(inputs))).backward()
        case.scalar(flatten(case.call(inputs))).backward()
    assert relative_error(inputs["weight"].grad, 2 * case.expected().gradients["weight"]) < 5e-5


def test_a_nan_row_shows_and_spares_the_other_rows(device, route):
    case = peaked().to(device, torch.float32)
    case.inputs["hidden"][3, 0] = torch.nan
    with sampled():
        gradients = case.run().gradients
    assert (~gradients["hidden"].isfinite()).any(1).nonzero().tolist() == [[3]]
    assert not gradients["weight"].isfinite().all()
    assert not gradients["bias"].isfinite().all()


@pytest.mark.parametrize("trained", [("hidden", "weight", "bias"), ("hidden",)])
@pytest.mark.parametrize("padding", [3, 200, 300])  # 300 covers all the rows that are drawn twice
def test_nan_rows_without_a_gradient_spare_the_estimate(padding, trained, device, route):
    case = dataclasses.replace(peaked(rows=400), trained=trained).to(device, torch.float32)
    case.upstream[0][:padding] = 0
    want = case.expected()
    case.inputs["hidden"][:padding] = torch.nan
    with sampled(2.0**-8):
        run = case.run()
    assert 0.5 < last_sampling().relative_error / worst_error(run, want) < 2


def test_no_gradient_and_no_rows(device, route):
    case = peaked().to(device, torch.float32)
    silent = dataclasses.replace(case, upstream=[0 * case.upstream[0]])
    for each in (silent, case.changed(mask=torch.zeros(96, device=device))):
        with sampled():
            assert not any(gradient.any() for gradient in each.run().gradients.values())
        assert last_sampling() == lossd.torch.Sampling(0, 0)


def test_peaked_rows_are_sampled_unasked_and_keep_little(device):
    case = peaked(rows=600, vocab=16_001, spread=12.0).to(device, torch.bfloat16)
    with sampled(plan="auto") as trace:
        case.check()
    assert trace.forward[0].chunks > 1
    assert trace.backward[0].workspace_bytes < 600 * 16_001 * 2 / 20


def later_flat():
    case = peaked(rows=2000, width=16, vocab=4001, spread=30.0)
    case.inputs["hidden"][256:] /= 64
    return case


@pytest.mark.parametrize(
    ("make", "limits", "reason", "plan"),
    [
        (lambda: peaked(spread=1.0), {}, "so flat", "keep"),
        (later_flat, {}, "so flat", "recompute"),
        (later_flat, {"max_rows": 2000}, "so flat", "recompute"),
        (
            later_flat,
            {"plan": "sampled", "max_rows": 2000, "workspace": "64MiB"},
            "fit",
            "recompute",
        ),
        (lambda: peaked(spread=1.0), {"plan": "sampled", "workspace": 400_000}, "fit", "keep_part"),
        (peaked, {"plan": "recompute"}, "forced", "recompute"),
        (lambda: draw("FusedLinearJSDLoss"), {}, "distillation", "keep"),
        (lambda: draw("KLDIVLoss"), {}, "given matrices", "direct"),
        (lambda: CASES["ce-sum-smoothing"][0], {}, "label smoothing", "keep"),
    ],
)
def test_what_cannot_be_served_runs_exact_and_says_so_once(
    make, limits, reason, plan, device, route
):
    case = make().to(device, torch.float32)
    with (
        warnings.catch_warnings(record=True, action="always") as said,
        backward_mode("sampled"),
        lossd.torch.execution(**limits) as trace,
    ):
        runs = [case.run(), case.run()]
    assert [reason in str(each.message) for each in said] == [True]
    assert last_sampling() is None
    assert {report.plan for report in trace.backward} == {plan}
    case.check(runs[1])


def test_the_mode_as_a_call_a_context_and_a_variable(monkeypatch):
    case = peaked(vocab=8001, spread=12.0)

    def samples():
        case.run()
        return last_sampling() is not None

    monkeypatch.setattr(lossd.torch.sampling, "_chosen", None)
    assert not samples()
    monkeypatch.setenv("LOSSD_BACKWARD", " Sampled\n")
    assert samples()
    exact = backward_mode("exact")
    for _ in range(2):
        with exact:
            assert not samples()
        assert samples()
    backward_mode("exact")
    assert not samples()
    with backward_mode("sampled"):
        pending = lossd.torch.submit(case.call, case.leaves())
    case.scalar(flatten(pending.result())).backward()
    assert last_sampling() is not None


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("fast",), "mode: got 'fast', want 'exact' or 'sampled'"),
        (("sampled", 0), "threshold: got 0"),
        (("sampled", math.nan), "threshold: got nan"),
        (("sampled", 12), "threshold: got 12"),
        (("sampled", "1e-3"), "threshold: got '1e-3'"),
        (("sampled", 0.1, 0.5), "seed: got 0.5"),
    ],
)
def test_bad_arguments_change_nothing(arguments, text):
    with pytest.raises(lossd.InvalidArgumentError, match=text):
        backward_mode(*arguments)
    plain_logprobs().check()


def test_bad_settings_are_named(monkeypatch):
    with (
        lossd.torch.execution(plan="sampled"),
        pytest.raises(lossd.InvalidArgumentError, match="needs a sampled backward mode"),
    ):
        plain_logprobs().run()
    monkeypatch.setenv("LOSSD_BACKWARD", "sample")
    with pytest.raises(lossd.InvalidArgumentError, match="LOSSD_BACKWARD: got 'sample'"):
        plain_logprobs().run()


def test_a_server_publishes_what_is_traded():
    with Watched() as server, lossd.connect(server.address, run="a"):
        with backward_mode("sampled"), pytest.warns(lossd.LossdWarning):
            peaked(spread=1.0).run()
        with sampled():
            peaked().run()
            peaked().run()
        scrape = server.scrape()
    assert scrape.total("sampling_steps_total", run="a", outcome="sampled") == 2
    assert scrape.total("sampling_steps_total", run="a", outcome="flat_rows") == 1
    for name, value in vars(last_sampling()).items():
        assert scrape.total(f"sampling_{name}", run="a") == pytest.approx(value)
