"""The FP8 backward pass: close to exact, repeatable, and exact wherever 8 bits would not do."""

import contextlib
import dataclasses
import math
import signal
import warnings

import pytest
import torch

import lossd
import lossd.torch
import test_sampling
from cases import DTYPES, Run, assert_close, flatten, relative_error
from draws import Sizes, draw, plain_logprobs
from lossd.torch import backward_mode, last_sampling
from scrapes import Watched
from servers import Server
from test_conformance import CASES
from test_properties import seeded
from test_sampling import SAMPLED, peaked, real_rows, same, servable, worst_error

pytestmark = pytest.mark.filterwarnings("ignore:.*(padded with zeros|num_items_in_batch. unread)")
ERROR = 3.5e-3  # in every type, unless the exact mode itself errs by more
PARTS = [("hidden", "weight", "bias"), ("hidden",), ("weight",), ("bias",)]
unwarned = test_sampling.unwarned


@contextlib.contextmanager
def fp8(**limits):
    """Checks that every step with a gradient went that way."""
    with backward_mode("fp8"), lossd.torch.execution(plan="fp8", **limits) as trace:
        yield trace
    assert {report.plan for report in trace.backward if report.rows} <= {"fp8"}


def flat(rows=96, vocab=5003, spread=2.5, **options):
    """Most of each row is tail, so that a fault there is far above the noise."""
    return peaked(rows, 40, vocab, spread, **options)


def check(case, run=None):
    run, want = run or case.run(), case.expected()
    for got, wanted in zip(run.outputs, want.outputs, strict=True):
        assert_close(got, wanted, atol=2e-5)
    for name, wanted in want.gradients.items():
        assert run.gradients[name].dtype == case.inputs[name].dtype
        assert (run.gradients[name].double() - wanted).norm() <= ERROR * wanted.norm(), name
    return run


def test_leaving_the_tail_out_would_fail_that_check():
    case = flat()
    hidden, weight, bias, ids, _ = case.inputs.values()
    p = (hidden @ weight.T + bias).softmax(-1)
    rows = torch.nn.functional.one_hot(ids, len(weight)) - p * (p >= 2.0**-8)
    without = (case.upstream[0][:, None] * rows).T @ hidden
    assert relative_error(without, case.expected().gradients["weight"]) > 5 * ERROR


def with_a_small_bonus(case):
    """No target outweighs the tail of the entropy's gradient, so a large one runs exact."""
    if case.name != "logprobs":
        return case
    return dataclasses.replace(
        case, upstream=[case.upstream[0], *(u / 16 for u in case.upstream[1:])]
    )


def test_conformance(device, route):
    for case, _, _ in CASES.values():
        if servable(case):
            with fp8(max_rows=5):
                check(case.to(device, torch.float32))


@pytest.mark.parametrize(("name", "seed"), seeded(SAMPLED))
def test_random_options_match_float64(name, seed, device):
    case = draw(name, seed, Sizes(4, 9, 24 + seed, 2500 + 7 * seed))
    case = (case if servable(case) else case.changed(label_smoothing=0.0)).to(
        device, [torch.float32, torch.bfloat16][seed % 2]
    )
    with fp8(max_rows=7 + seed, max_columns=700):
        check(with_a_small_bonus(case))


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name in SAMPLED for seed in range(2)])
def test_the_fused_kernels_over_ragged_tiles(name, seed, hopper):
    case = draw(name, seed, Sizes(50, 13, 136 + 520 * seed, 4025 + 101 * seed))
    case = (case if servable(case) else case.changed(label_smoothing=0.0)).to(
        hopper, torch.bfloat16
    )
    with fp8(kernels="fused", max_rows=290, max_columns=1500) as trace:
        check(with_a_small_bonus(case))
    assert {report.kernels for report in trace.forward} == {"hopper"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trained", PARTS, ids="+".join)
@pytest.mark.parametrize(
    "options",
    [{}, {"entropy": True}, {"softcap": 6.0, "temperature": 0.8, "logit_scale": 1.1}],
    ids=["plain", "entropy", "capped"],
)
def test_the_estimate_is_within_a_factor_of_two(options, trained, dtype, device):
    case = dataclasses.replace(flat(**options), trained=trained).to(device, DTYPES[dtype])
    with fp8():
        run = check(case)
    assert 0.5 < last_sampling().relative_error / worst_error(run, case.expected()) < 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_real_models_rows(dtype, device, route):
    case = real_rows().to(device, DTYPES[dtype])
    with fp8():
        run = check(case)
    assert 0.5 < last_sampling().relative_error / worst_error(run, case.expected()) < 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_have_the_exact_modes_bits_and_gradients_repeat(dtype, device, route):
    case = flat(rows=700).to(device, DTYPES[dtype])
    with fp8():
        first, second = case.run(), case.run()
    assert all(map(torch.equal, first.outputs, case.run().outputs))
    assert same(first, second)


def test_a_temperature_for_each_token(device):
    temperature = 0.6 + torch.rand(96, generator=torch.Generator().manual_seed(0))
    for entropy in (False, True):
        case = flat(entropy=entropy, temperature=temperature).to(device, torch.float32)
        with fp8(max_rows=40):
            run = case.run()
        assert (
            worst_error(run, case.changed(temperature=temperature[:, None].to(device)).expected())
            < ERROR
        )


@pytest.mark.parametrize("trained", PARTS[:2], ids="+".join)
def test_any_workspace_serves_any_number_of_rows(trained, device):
    """All of the tail is kept, then a part, then none, and last the rows go in blocks."""
    case = dataclasses.replace(flat(rows=300), trained=trained).to(device, torch.bfloat16)
    case = case.changed(mask=torch.arange(300, device=device) % 7 != 0)
    case.upstream[0][::5] = 0
    tiles = []
    for workspace in (64_000_000, 3_000_000, 2_000_000, 1_400_000, 700_000, 200_000):
        with fp8(workspace=workspace) as trace:
            check(case)
        assert all(report.workspace_bytes <= workspace for report in trace.forward + trace.backward)
        tiles.append(trace.backward[0].chunks)
    assert tiles[0] == (2 if "weight" in trained else 1)  # One part lies in the weight's gradient.
    assert tiles[-1] > 20


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_frozen_heads_picks_may_be_added_before_or_after_the_row_gradients(dtype, device, route):
    """Before, if there is room for the rows' sums in fp32. A z-loss changes only their factor."""
    case = peaked(200, 1024, 601, 2.5).changed(outputs=("logp", "lse"))
    logp = case.upstream[0].masked_fill(torch.arange(200) % 5 == 0, 0)
    case = dataclasses.replace(case, trained=("hidden",), upstream=[logp, logp / 8])
    case = case.to(device, DTYPES[dtype])
    entries = []
    for workspace in (64_000_000, 1_600_000):
        with fp8(workspace=workspace) as trace:
            assert not check(case).gradients["hidden"][::5].any()
        assert trace.backward[0].chunks == 1  # Nothing was recomputed.
        assert trace.backward[0].workspace_bytes <= workspace
        entries.append(last_sampling().entries_per_row)
    assert entries[0] == pytest.approx(entries[1], abs=0.05)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [50, 128, 257, 700])
def test_a_tail_in_the_weights_gradient_gives_what_one_beside_it_does(rows, dtype, device, route):
    """A token's line is shorter than its row of the gradient, as long, or longer."""
    case = peaked(rows, 64, 5003, 2.5).to(device, DTYPES[dtype])
    with fp8(max_columns=1000):
        within = check(case)
    with fp8(max_columns=1000, borrow=False):
        beside = check(case)
    for name, gradient in within.gradients.items():
        assert relative_error(gradient, beside.gradients[name].double()) < 1e-3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("entropy", [False, True], ids=["kept", "recomputed"])
def test_slices_may_lie_in_the_unwritten_gradient(entropy, dtype, device):
    case = with_a_small_bonus(peaked(300, 75, 5003, 2.5, entropy=entropy)).to(device, DTYPES[dtype])
    for workspace in range(1_200_000, 2_200_000, 200_000):
        with fp8(workspace=workspace):
            check(case)


def test_the_largest_limits_are_none(device):
    case = flat().to(device, torch.float32)
    with fp8():
        want = case.run()
    with fp8(max_rows=2**63 - 1, max_columns=2**63 - 1):
        assert same(want, case.run())


def test_a_second_backward_is_in_fp8_too(device, route):
    case = flat().to(device, torch.float32)
    inputs = case.leaves()
    trained = [inputs[name] for name in case.trained]
    with fp8(max_rows=40, max_columns=2000) as trace:
        outputs = flatten(case.call(inputs))
        for _ in range(2):
            gradients = torch.autograd.grad(case.scalar(outputs), trained, retain_graph=True)
            check(case, Run(outputs, dict(zip(case.trained, gradients, strict=True))))
    # A client runs Forward again instead.
    assert [report.chunks > 3 for report in trace.backward] == [False, route is None]


def test_a_weight_that_is_cast_in_slices(device):
    case = flat().to(device, torch.bfloat16)

    def call(inputs):
        # The same numbers once they are cast, but not before.
        return case.call(inputs | {"weight": inputs["weight"].float() * (1 + 2**-10)})

    for workspace in (600_000, 64_000_000):
        with fp8(workspace=workspace):
            check(case, case.run(call))


def test_every_token_gets_a_gradient_however_rare(device):
    case = flat().to(device, torch.float32)
    case.inputs["bias"][-2000:] -= torch.linspace(5, 14, 2000, device=device)
    case.inputs["ids"].clamp_(max=3000)
    with fp8():
        got = case.run().gradients["weight"][-2000:]
    want = case.expected().gradients["weight"][-2000:]
    errors = (got - want).norm(dim=1) / want.norm(dim=1)
    assert errors.median() < 0.12
    assert errors.max() < 0.5


def outlier_features(case):
    case.inputs["hidden"][:, :2] *= 3000
    case.inputs["weight"][:, :2] /= 3000
    case.inputs["weight"][:, 2] *= 500
    case.inputs["hidden"][:, 2] /= 500


def common_offsets(case):
    """Neither moves a probability."""
    case.inputs["weight"][:, :3] = 0
    case.inputs["hidden"][:, :3] += 100
    case.inputs["hidden"][:, 3:6] /= 100
    case.inputs["weight"][:, 3:6] += 30


def equal_rows(case):
    """Rounding to nearest would err alike in all of them."""
    case.inputs["hidden"][:] = case.inputs["hidden"][0]
    case.upstream[0].fill_(1)


def equal_tokens(case):
    case.inputs["weight"][2000:] = case.inputs["weight"][2000]
    case.inputs["bias"][2000:] = 2


def confident_rows(case):
    case.inputs["ids"][:] = 7
    case.inputs["weight"][:, 0] = 0
    case.inputs["weight"][7, 0] = 1
    case.inputs["hidden"][:, 0] = torch.linspace(10, 28, len(case.inputs["ids"]))


def unequal_upstream_gradients(case):
    case.upstream[0][::2] *= 1e6


@pytest.mark.parametrize(
    "spoil",
    [
        outlier_features,
        common_offsets,
        equal_rows,
        equal_tokens,
        confident_rows,
        unequal_upstream_gradients,
    ],
)
@pytest.mark.parametrize("limits", [{}, {"workspace": 1_000_000}], ids=["kept", "recomputed"])
def test_what_eight_bits_would_serve_badly_is_right_row_by_row(spoil, limits, device):
    case = flat(rows=400)
    spoil(case)
    case = case.to(device, torch.float32)
    with fp8(**limits):
        run = check(case)
    want = case.expected()
    assert 0.5 < last_sampling().relative_error / worst_error(run, want) < 2
    # A row's terms may cancel by chance, so its error is held to their size.
    weight = case.inputs["weight"]
    terms = -want.outputs[0].expm1() * case.upstream[0].abs() * weight.std(0).norm()
    assert ((run.gradients["hidden"] - want.gradients["hidden"]).norm(dim=1) / terms).max() < 2e-2


def test_the_estimate_includes_what_a_common_offset_costs_bf16_in_any_mode(device):
    case = flat(rows=400)
    case.inputs["hidden"][:, :3] /= 100
    case.inputs["weight"][:, :3] += 100
    case = case.to(device, torch.bfloat16)
    want = case.expected()
    exact = worst_error(case.run(), want)
    with fp8():
        error = worst_error(case.run(), want)
    assert ERROR < error < math.hypot(1.2 * exact, 2.5e-3)
    assert 0.5 < last_sampling().relative_error / error < 2


def test_a_noisy_step_gets_more_exact_entries(device, route):
    """Rows that are even over 400 tokens lie wholly just below the threshold."""
    with fp8():
        check(flat(vocab=400, spread=0.01).changed(bias=torch.zeros(400)).to(device, torch.float32))
    assert last_sampling().entries_per_row == 400


def only_lse():
    """Its gradient is the probabilities, with no target to outweigh the tail."""
    case = flat(spread=0.5).changed(outputs=("logp", "lse"))
    return dataclasses.replace(case, upstream=[None, case.upstream[0]])


@pytest.mark.parametrize(
    ("make", "limits", "reason"),
    [
        (flat, {"plan": "auto"}, "device|faster"),
        (only_lse, {}, "too large"),
        (only_lse, {"max_rows": 40, "workspace": 1_000_000}, "too large"),
        (flat, {"workspace": 30_000}, "fit"),
        (flat, {"plan": "recompute"}, "forced"),
        (lambda: draw("FusedLinearJSDLoss"), {}, "distillation"),
        (lambda: draw("KLDIVLoss"), {}, "given matrices"),
        (lambda: CASES["ce-sum-smoothing"][0], {}, "label smoothing"),
        (lambda: draw("FusedLinearTopKDistillationLoss"), {}, "score_ids"),
    ],
)
def test_what_cannot_be_served_runs_exact_and_says_so_once(make, limits, reason, device, route):
    case = make().to(device, torch.float32)
    with (
        pytest.warns(lossd.LossdWarning, match=f"not FP8 ones, as .*({reason})") as said,
        backward_mode("fp8"),
        lossd.torch.execution(**{"plan": "fp8"} | limits) as trace,
    ):
        runs = [case.run(), case.run()]
    assert len(said) == 1
    assert last_sampling() is None
    assert "fp8" not in {report.plan for report in trace.backward}
    case.check(runs[1])


@pytest.mark.filterwarnings("ignore:.*(not FP8 ones|non-finite)")
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["hidden", "weight", "bias", "upstream"])
def test_nan_and_infinity_reach_the_result_as_in_the_exact_mode(where, garbage, device, route):
    case = flat().to(device, torch.float32)
    (case.upstream[0] if where == "upstream" else case.inputs[where])[3] = garbage
    with backward_mode("fp8"), lossd.torch.execution(plan="fp8"):
        got = case.run().gradients
    with lossd.torch.execution(plan="recompute"):
        want = case.run().gradients
    assert not all(gradient.isfinite().all() for gradient in got.values())
    assert all(torch.equal(got[name].isfinite(), want[name].isfinite()) for name in want)


@pytest.mark.filterwarnings("ignore:.*non-finite")
@pytest.mark.parametrize("trained", PARTS[:2], ids="+".join)
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_rows_without_a_gradient_may_hold_anything(softcap, garbage, trained, device):
    case = dataclasses.replace(flat(softcap=softcap), trained=trained).to(device, torch.float32)
    case.upstream[0][:30] = 0
    want = case.expected()
    case.inputs["hidden"][:30, 1] = garbage
    with fp8():
        assert worst_error(case.run(), want) < ERROR


def test_no_gradient_and_no_rows(device, route):
    case = flat().to(device, torch.float32)
    silent = dataclasses.replace(case, upstream=[0 * case.upstream[0]])
    for each in (silent, case.changed(mask=torch.zeros(96, device=device))):
        with fp8():
            assert not any(gradient.any() for gradient in each.run().gradients.values())
        assert last_sampling() == lossd.torch.Sampling(0, 0)


def test_entries_are_counted(device, route):
    case = flat().to(device, torch.float32)
    hidden, weight, bias, ids, _ = case.inputs.values()
    p = (hidden @ weight.T + bias).softmax(-1).scatter(1, ids[:, None], 0)
    want = 1 + (p >= p.sum(1, keepdim=True) / 256).sum(1).double().mean()
    for trained in PARTS:
        with fp8():
            dataclasses.replace(case, trained=trained).run()
        assert last_sampling().entries_per_row == pytest.approx(float(want), abs=0.05)


def test_a_server_gives_the_same_bits_over_every_transport(device, shared_server, transport):
    case = flat().changed(mask=torch.arange(96) % 5 != 0).to(device, torch.bfloat16)
    with fp8():
        here = case.run()
    with fp8(), lossd.connect(shared_server(device).address, transport=transport):
        assert same(here, case.run())


def test_a_retry_after_a_restart_is_still_fp8(device, tmp_path):
    address = f"unix:{tmp_path}/socket"
    case = flat().to(device, torch.float32)
    with fp8():
        want = case.run()
    inputs = case.leaves()
    with Server(device=device, listen=address) as first, lossd.connect(address):
        with fp8():
            outputs = flatten(case.call(inputs))
        first.stop(signal.SIGKILL)
        with Server(device=device, listen=address):
            case.scalar(outputs).backward()
    assert same(want, Run(outputs, {name: inputs[name].grad for name in case.trained}))


def test_sums_on_the_server(device, client):
    case = flat().to(device, torch.float32)
    inputs = case.leaves()
    with fp8():
        with client.accumulate(inputs["weight"]):
            case.scalar(flatten(case.call(inputs))).backward()
        case.scalar(flatten(case.call(inputs))).backward()
    assert relative_error(inputs["weight"].grad, 2 * case.expected().gradients["weight"]) < ERROR


def test_a_step_that_cannot_be_sampled_tries_fp8_if_both_are_allowed(device, route):
    with warnings.catch_warnings(action="error"), backward_mode("sampled,fp8"):
        with lossd.torch.execution() as trace:
            peaked(vocab=16_001, spread=12.0).to(device, torch.bfloat16).check()
        assert (trace.backward[0].plan, trace.backward[0].fp8) == ("sampled", None)
        with lossd.torch.execution(plan="fp8") as trace:
            check(flat().to(device, torch.float32))
        assert trace.backward[0].plan == "fp8"
    with (
        pytest.warns(lossd.LossdWarning, match="exact gradients") as said,
        backward_mode("sampled,fp8"),
        lossd.torch.execution() as trace,
    ):
        flat(spread=0.1).to(device, torch.float32).check()
    assert len(said) == 2
    assert trace.backward[0].sampling["exact_because"] == "flat_rows"
    assert trace.backward[0].fp8["exact_because"] in ("device", "slower")


@pytest.mark.parametrize("text", ["fp8", " FP8\n", "fp8, sampled"])
def test_the_mode_as_a_variable(text, monkeypatch):
    monkeypatch.setattr(lossd.torch.sampling, "_chosen", None)
    monkeypatch.setenv("LOSSD_BACKWARD", text)
    with lossd.torch.execution(plan="fp8") as trace:
        flat().run()
    assert trace.backward[0].plan == "fp8"


def test_bad_settings_are_named():
    with (
        lossd.torch.execution(plan="fp8"),
        pytest.raises(lossd.InvalidArgumentError, match="needs the backward mode fp8"),
    ):
        plain_logprobs().run()
    with pytest.raises(lossd.InvalidArgumentError, match="mode: got 'exact,fp8'"):
        backward_mode("exact,fp8")
    with pytest.warns(lossd.LossdWarning, match="unread"), backward_mode("fp8", seed=1):
        pass


def test_a_server_publishes_what_is_traded():
    with Watched() as server, lossd.connect(server.address, run="a"):
        with backward_mode("fp8"), pytest.warns(lossd.LossdWarning):
            flat().run()
        with fp8():
            flat().run()
            flat().run()
        scrape = server.scrape()
    assert scrape.total("fp8_steps_total", run="a", outcome="fp8") == 2
    assert scrape.total("fp8_steps_total", run="a", outcome="device") == 1
    for name, value in vars(last_sampling()).items():
        assert scrape.total(f"fp8_{name}", run="a") == pytest.approx(value)
