"""Score ids, supports, top ids and a temperature for each token, against float64."""

import dataclasses

import pytest
import torch

import lossd
from cases import DTYPES, GRADIENT_ERROR, assert_close, relative_error
from conftest import needs_gpu
from lossd.torch import FusedLinearGRPOLoss, backward_mode, execution, logprobs
from servers import Server, devices
from sets import COMBINATIONS, FEATURES, SetCase, draw, in_float64

combinations = pytest.mark.parametrize("features", COMBINATIONS, ids="+".join)
TYPES = list(DTYPES.values())
# Enough for a GPU to gather a dozen ids a token one by one, and to filter the top ids in its GEMM.
WIDE = 20_011


def plans_for(case):
    plans = ["auto", "keep", "keep_part", "recompute"]
    supports = case.given.get("support_ids")
    if supports is not None and (supports[case.given.get("mask", ...)] >= 0).any():
        plans.append("sparse")
    return plans


def check_under_each_plan(case, **limits):
    for plan in plans_for(case):
        with execution(plan=plan, **limits) as trace:
            case.check()
        assert plan in ("auto", trace.forward[0].plan)


def seed_of(features, index):
    return 10 * COMBINATIONS.index(features) + index


@pytest.mark.parametrize("index", range(6))
@combinations
def test_every_plan_matches_float64(features, index, device):
    """With a small vocabulary the ids' logits come from a GEMM, and else from dot products."""
    vocab = (67, 5003)[index // 3]
    case = draw(features, seed_of(features, index), device, TYPES[index % 3], vocab=vocab)
    check_under_each_plan(case, kernels="blas", max_rows=5 + index, max_columns=vocab // 3)


@pytest.mark.parametrize("index", range(4))
@combinations
def test_fused_kernels_match_float64_over_ragged_tiles(features, index, hopper):
    dtype, vocab = TYPES[1 + index % 2], (1031, WIDE)[index // 2]
    case = draw(features, seed_of(features, 6 + index), hopper, dtype, (9, 61), 136, vocab, 9)
    check_under_each_plan(case, kernels="fused", max_rows=290, max_columns=vocab // 3)
    dataclasses.replace(case, trained=()).check()


@combinations
def test_a_server_gives_the_same_bits_as_this_process(features, device, shared_server):
    seed = 1000 + COMBINATIONS.index(features)
    case = draw(features, seed, device, TYPES[seed % 3], vocab=(301, WIDE)[seed % 2])
    here = case.run()
    with lossd.connect(shared_server(device).address):
        there = case.check()
        dataclasses.replace(case, trained=()).check()
    for ours, theirs in zip(here, there, strict=True):
        assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_large_sets_cross_every_transport(forced_client, device):
    draw(FEATURES, 5, device, torch.float32, (4, 150), vocab=1100, each=512).check()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def three_ranks(request):
    with Server(device=devices(request.param, 3)) as server:
        server.device = request.param
        yield server
        assert server.stop() == 0


@combinations
def test_three_ranks_match_float64(features, three_ranks):
    seed = 2000 + COMBINATIONS.index(features)
    vocab = (301, 3 * WIDE + 1)[seed % 2]
    case = draw(features, seed, three_ranks.device, TYPES[seed % 3], width=16, vocab=vocab)
    with lossd.connect(three_ranks.address):
        check_under_each_plan(case, max_rows=11, max_columns=vocab // 5)
        dataclasses.replace(case, trained=()).check()


def test_three_ranks_refuse_a_bad_id_and_go_on(three_ranks):
    case = draw(("score_ids", "top_k"), 1, three_ranks.device, torch.float32, vocab=12)
    bad = case.given | {"score_ids": torch.full_like(case.given["score_ids"], 12)}
    with lossd.connect(three_ranks.address):
        with pytest.raises(lossd.InvalidArgumentError, match=r"score_ids\[.*got 12"):
            logprobs(**bad)
        SetCase(case.given | {"top_k": 12}, ("top_logp",)).check()  # more than any rank has


def plain(device, dtype=torch.float32, rows=6, width=16, vocab=WIDE):
    generator = torch.Generator().manual_seed(0)
    given = {
        "hidden": torch.randn(rows, width, generator=generator).to(dtype),
        "weight": (torch.randn(vocab, width, generator=generator) * 3 / width**0.5).to(dtype),
        "ids": torch.randint(vocab, (rows,), generator=generator),
    }
    return {name: value.to(device) for name, value in given.items()}


def with_support(given, size=5):
    steps = torch.arange(size, device=given["ids"].device) * 37
    return given | {"support_ids": (given["ids"][:, None] + steps) % len(given["weight"])}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("gap", [20, 90, 300])
def test_the_rest_stays_exact_when_the_score_ids_hold_all_but_a_trace(gap, dtype, device, route):
    given = plain(device, dtype)
    given["score_ids"] = torch.arange(3, device=device).expand(6, 3)
    given["bias"] = torch.zeros(WIDE, dtype=dtype, device=device)
    given["bias"][:3] = gap
    case = SetCase(given | {"outputs": ("rest_logp",)}, ("rest_logp",))
    check_under_each_plan(case)
    assert case.run()[0]["rest_logp"].max() < 25 - gap


def test_a_confident_score_id_keeps_its_small_log_probability_and_gradient(device):
    given = plain(device) | {"bias": torch.zeros(WIDE, device=device)}
    given["bias"][7] = 45
    given["score_ids"] = torch.full((6, 1), 7, device=device)
    got, gradients = SetCase(given, ("score_logp",), ("hidden",)).run()
    z = given["hidden"].double() @ given["weight"].double().T + given["bias"]
    odds = (z - z[:, 7:8]).exp().index_fill(1, torch.tensor([7], device=device), 0)
    assert odds.sum(1).max() < 1e-9
    assert (got["score_logp"][:, 0] / -odds.sum(1) - 1).abs().max() < 1e-4
    direction = odds.sum(1, keepdim=True) * given["weight"][7] - odds @ given["weight"].double()
    moved = gradients["hidden"].any(1)
    cosine = torch.cosine_similarity(gradients["hidden"].double(), direction, eps=1e-300)
    assert moved.any()
    assert (cosine[moved].abs() > 1 - 1e-8).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_score_ids_may_cover_the_vocabulary(dtype, device):
    given = plain(device, dtype, vocab=40)
    given["score_ids"] = torch.arange(40, device=device).expand(6, 40)
    case = SetCase(given | {"outputs": ("entropy", "rest_logp")}, ("score_logp", "entropy"))
    check_under_each_plan(case)
    assert (case.run()[0]["rest_logp"] == -torch.inf).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_a_bias_can_ban_ids_of_any_set(dtype, device):
    given = with_support(plain(device, dtype)) | {"top_k": 4}
    given["support_ids"][3:] = -1
    given["score_ids"] = given["support_ids"][:1, :3].expand(6, 3)
    given["bias"] = torch.zeros(WIDE, dtype=dtype, device=device)
    given["bias"][given["support_ids"][:3, 1]] = -torch.inf
    outputs = ("logp", "entropy", "rest_logp")
    check_under_each_plan(
        SetCase(given | {"outputs": outputs}, (*outputs, "score_logp", "top_logp"))
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_a_support_needs_no_gemm_and_gives_other_tokens_no_gradient(dtype, device, route):
    given = with_support(plain(device, dtype))
    given["bias"] = torch.zeros(WIDE, dtype=dtype, device=device)
    inside = torch.zeros(WIDE, dtype=torch.bool, device=device)
    inside[given["support_ids"]] = True
    with execution() as trace:
        want, gradients = SetCase(given, ("logp",)).check()
    assert [report.plan for report in trace.forward + trace.backward] == ["sparse", "sparse"]
    assert not gradients["weight"][~inside].any()
    assert not gradients["bias"][~inside].any()

    # A GEMM would spread these.
    spoilt = given | {"weight": given["weight"].masked_fill(~inside[:, None], torch.nan)}
    got, again = SetCase(spoilt, ("logp",)).run()
    assert torch.equal(got["logp"], want["logp"])
    assert all(torch.equal(again[name], gradients[name]) for name in gradients)


def test_a_logged_entropy_leaves_backward_sparse_and_a_trained_one_does_not(device):
    given = with_support(plain(device, torch.bfloat16)) | {"outputs": ("logp", "entropy")}
    for through, plan in ((("logp",), "sparse"), (("logp", "entropy"), "recompute")):
        with execution() as trace:
            SetCase(given, through).check()
        assert trace.backward[0].plan == plan


def test_wide_supports_take_the_dense_way(device):
    given = with_support(plain(device, torch.bfloat16), WIDE // 2)
    with execution() as trace:
        _, gradients = SetCase(given, ("logp",)).check()
    assert trace.backward[0].plan == "recompute"
    inside = torch.zeros(WIDE, dtype=torch.bool, device=device)
    inside[given["support_ids"]] = True
    assert not gradients["weight"][~inside].any()


@pytest.mark.parametrize("features", [("score_ids",), ("support_ids",), ("top_k",)], ids="+".join)
def test_backward_can_run_twice_and_needs_the_ids_no_more(features, device):
    case = draw(features, 3, device, torch.float32, vocab=WIDE)
    inputs = dataclasses.replace(case, trained=("hidden", "weight")).leaves()
    out = logprobs(**inputs)
    loss = sum(getattr(out, name).nan_to_num(neginf=0).sum() for name in case.through)
    first = torch.autograd.grad(loss, (inputs["hidden"], inputs["weight"]), retain_graph=True)
    inputs.get(features[0].replace("top_k", "ids")).fill_(-7)
    second = torch.autograd.grad(loss, (inputs["hidden"], inputs["weight"]))
    for once, again in zip(first, second, strict=True):
        assert relative_error(again, once.double()) < GRADIENT_ERROR[torch.float32]


@combinations
def test_an_fp32_weight_under_autocast_is_read_as_bf16(features, device):
    case = draw(features, 4, device, torch.bfloat16, vocab=WIDE)
    case.trained = ("hidden", "weight")
    want, exact = case.run()
    weight = case.given["weight"].float() * (1 + 2**-11)
    with torch.autocast(device, torch.bfloat16), execution(workspace="1MiB"):
        got, gradients = dataclasses.replace(case, given=case.given | {"weight": weight}).run()
    for name in want:
        assert_close(got[name].nan_to_num(neginf=0), want[name].nan_to_num(neginf=0), what=name)
    for name in exact:
        assert (
            relative_error(gradients[name], exact[name].double()) < GRADIENT_ERROR[torch.bfloat16]
        )


def whole_numbers(device, dtype, vocab):
    """Logits that every type holds exactly, and so many ties."""
    given = plain(device, dtype, 300, vocab=vocab)
    given["hidden"], given["weight"] = given["hidden"].round(), given["weight"].round()
    return given


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("k", "vocab"), [(1, 9), (9, 9), (64, WIDE), (300, 700), (1024, 33_001)])
def test_top_ids_come_likeliest_first_and_ties_go_to_the_lowest_id(k, vocab, dtype, device):
    given = whole_numbers(device, dtype, vocab)
    given["hidden"][1] = 0  # All its logits are equal.
    z = given["hidden"].float() @ given["weight"].float().T
    want = z.sort(descending=True, stable=True).indices[:, :k]
    assert torch.equal(logprobs(**given, top_k=k).top_ids, want)


@pytest.mark.parametrize("order", ["rising", "periodic", "banned"])
def test_top_ids_do_not_depend_on_where_the_likely_tokens_lie(order, device):
    given = whole_numbers(device, torch.bfloat16, WIDE)
    tokens = torch.arange(WIDE, device=device)
    given["bias"] = {
        "rising": tokens / 64,
        "periodic": 64.0 * (tokens % 64 == 0),
        "banned": torch.where(tokens % 500 == 3, 0.0, -torch.inf),
    }[order]
    z = given["hidden"].float() @ given["weight"].float().T + given["bias"]
    got, _ = SetCase(given | {"top_k": 64}, (), ()).check()
    assert torch.equal(got["top_ids"], z.sort(descending=True, stable=True).indices[:, :64])


@pytest.mark.parametrize("features", [*zip(FEATURES[:3], strict=True), FEATURES], ids="+".join)
def test_a_nan_row_without_a_gradient_does_not_reach_the_others(features, device):
    case = draw(features, 8, device, torch.bfloat16, (2, 100), vocab=WIDE)
    given = case.given
    given["mask"] = given.get("mask", torch.ones_like(given["ids"])).bool()
    at = tuple(given["mask"].nonzero()[50])
    given["hidden"][at] = torch.nan
    for plan in plans_for(case):
        inputs = dataclasses.replace(case, trained=("hidden", "weight")).leaves()
        with execution(plan=plan):
            out = logprobs(**inputs)
        chosen = [getattr(out, name) for name in case.through]
        assert out.logp[at].isnan()
        assert out.logp.isnan().sum() == 1
        upstream = [each.isfinite().float() for each in chosen]
        for each in upstream:
            each[at] = 0
        torch.autograd.backward(chosen, upstream)
        assert inputs["weight"].grad.isfinite().all()
        assert inputs["hidden"].grad.isfinite().all()


@pytest.mark.parametrize("shape", [(0,), (2, 0), (2, 3)])
def test_nothing_to_score_gives_zeros_that_are_tied_to_the_inputs(shape, device, route):
    hidden = torch.randn(*shape, 8, device=device, requires_grad=True)
    weight = torch.randn(50, 8, device=device, requires_grad=True)
    ids = torch.full((*shape, 4), 999, device=device)
    sets = {"score_ids": ids, "support_ids": ids, "top_k": 2, "outputs": ("logp", "rest_logp")}
    out = logprobs(hidden, weight, ids[..., 0], mask=torch.zeros_like(ids[..., 0]), **sets)
    assert (out.score_logp.shape, out.top_ids.shape) == ((*shape, 4), (*shape, 2))
    (out.score_logp.sum() + out.top_logp.sum() + out.rest_logp.sum()).backward()
    assert not any(each.any() for each in (out.score_logp, out.top_ids, hidden.grad, weight.grad))


def test_sets_may_be_empty(device, route):
    given = plain(device, vocab=50)
    none = given["ids"].new_zeros(6, 0)
    sets = {"score_ids": none, "support_ids": none, "outputs": ("logp", "rest_logp")}
    SetCase(given | sets, ("logp", "score_logp", "rest_logp")).check()


def test_ids_may_be_on_the_host_and_of_any_integer_type(device):
    given = with_support(plain(device, vocab=100))
    want = logprobs(**given).logp
    for dtype in (torch.int32, torch.int16, torch.int8, torch.uint8):
        other = given | {"support_ids": given["support_ids"].to("cpu", dtype)}
        assert torch.equal(logprobs(**other).logp, want)


def test_outputs_may_name_those_that_come_with_an_argument(device):
    out = logprobs(**plain(device), top_k=3, outputs=("top_ids", "top_logp"))
    assert {name for name, value in vars(out).items() if value is not None} == {
        "top_ids",
        "top_logp",
    }


def ids_with(value, size=3):
    ids = torch.arange(size).repeat(2, 4, 1)
    ids[1, 2, -1] = value
    return ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"score_ids": ids_with(50)},
            r"score_ids\[1, 2, 2\]: got 50, want .* in \[0, 50\)",
        ),
        ({"score_ids": ids_with(-100)}, r"score_ids\[1, 2, 2\]: got -100"),
        ({"support_ids": ids_with(2**32 + 2)}, r"support_ids\[1, 2, 2\]: got 4294967298"),
        ({"support_ids": ids_with(7)}, r"ids\[1, 2\]: got 2, want a token of its support"),
        ({"score_ids": ids_with(1)[0]}, r"score_ids.shape: got \[4, 3\], want the positions"),
        ({"support_ids": ids_with(2).float()}, "support_ids.dtype: got float32"),
        ({"score_ids": ids_with(1, 2**14 + 1)}, "want at most 16384 ids a token"),
        ({"outputs": ("rest_logp",)}, "score_ids: got nothing"),
        ({"outputs": ("score_logp",)}, "score_logp"),
        ({"top_k": 0}, "top_k: got 0, want a number from 1 to 1024"),
        ({"top_k": 1025}, "top_k: got 1025"),
        ({"top_k": 51}, "top_k: got 51, want at most the vocabulary's size, 50"),
        ({"temperature": torch.ones(3)}, r"temperature.shape: got \[3\]"),
        ({"temperature": torch.tensor([1, 1, 0.0, 1])}, r"temperatures\[0, 2\]: got 0"),
        ({"temperature": torch.ones(4, requires_grad=True)}, "temperature: .* a derivative"),
    ],
)
def test_bad_sets_are_refused_by_name(arguments, message, device, route):
    hidden, weight = torch.randn(2, 4, 8, device=device), torch.randn(50, 8, device=device)
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with pytest.raises(lossd.InvalidArgumentError, match=message):
        logprobs(hidden, weight, torch.full((2, 4), 2, device=device), **arguments)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_sampled_step_with_sets_or_temperatures_is_exact_and_says_so(
    feature, device, monkeypatch
):
    monkeypatch.setattr(lossd.torch.sampling, "_warned", set())
    with backward_mode("sampled"), pytest.warns(lossd.LossdWarning, match=feature):
        draw((feature,), 0, device, torch.float32).check()


def test_a_frozen_head_takes_a_temperature_for_each_token(device):
    case = draw(("temperature",), 1, device, torch.bfloat16)
    with execution(plan="frozen_head", max_rows=4) as trace:
        SetCase(case.given, ("logp",), ("hidden",)).check()
    assert trace.backward[0].plan == "frozen_head"


@pytest.mark.parametrize("plan", ["auto", "keep", "keep_part", "row_chunks", "recompute", "sparse"])
@pytest.mark.parametrize("seed", range(4))
def test_grpo_normalises_both_heads_over_the_support(seed, plan, device, route):
    dtype, vocab = TYPES[seed % 3], (301, WIDE)[seed % 2]
    given = draw(("support_ids",), seed, device, dtype, (4, 7), vocab=vocab).given
    given = {name: given[name] for name in ("hidden", "weight", "ids", "support_ids")} | {
        "mask": given.get("mask", torch.ones_like(given["ids"])).bool(),
        "temperature": 0.8,
    }
    case, mask = SetCase(given, ()), given["mask"]
    other = {name: given[name] * 1.25 for name in ("hidden", "weight")}
    advantages = torch.tensor([1.0, 0, -0.5, 2], device=device)

    wide = case.leaves(torch.float64)
    logp = in_float64(wide)["logp"]
    gap = in_float64(given | {name: value.double() for name, value in other.items()})["logp"] - logp
    old = logp.detach().float() + torch.linspace(-0.4, 0.4, 7, device=device)
    ratio, gain = (logp - old).exp(), advantages[:, None]
    terms = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain) + 0.04 * (gap.expm1() - gap)
    terms[mask].mean().backward()

    inputs = case.leaves()
    with execution(plan=plan, max_rows=9, max_columns=vocab // 3) as trace:
        loss, _ = FusedLinearGRPOLoss(temperature=0.8)(
            *(inputs["hidden"], inputs["weight"], given["ids"], mask, advantages),
            old_per_token_logps=old,
            ref_input=other["hidden"],
            ref_weight=other["weight"],
            support_ids=given["support_ids"],
        )
    loss.backward()
    assert plan in ("auto", trace.forward[0].plan)
    assert_close(loss, terms[mask].mean())
    for name in ("hidden", "weight"):
        assert relative_error(inputs[name].grad, wide[name].grad) < GRADIENT_ERROR[dtype]


def test_a_named_head_gives_its_top_ids_without_travelling(client, device):
    given = plain(device, torch.bfloat16)
    want = logprobs(**given, top_k=8, softcap=5.0)
    head = client.put_head("top-ids", given["weight"], softcap=5.0)
    got = logprobs(**given | {"weight": head}, top_k=8)
    client.drop_head("top-ids")
    assert torch.equal(got.top_ids, want.top_ids)
    assert torch.equal(got.top_logp, want.top_logp)


def test_a_server_counts_the_top_ids_that_it_must_return():
    given = plain("cpu", rows=2000, width=8, vocab=1024)
    with Server("--max-request-size", "1MiB") as server, lossd.connect(server.address):
        logprobs(**given, top_k=4)
        with pytest.raises(lossd.Error, match="--max-request-size"):
            logprobs(**given, top_k=1024)


def test_a_client_with_only_the_proto_can_use_every_set(shared_server):
    wire = pytest.importorskip("raw").Wire(shared_server("cpu").address)

    def integers(*values):
        return {"dtype": "INT64", "shape": [1, len(values)], "values": values}

    inputs = {
        "hidden": {"shape": [1, 1], "values": [1]},
        "weight": {"shape": [4, 1], "values": (2 * torch.tensor([1.0, 2, 3, 4]).log()).tolist()},
        "ids": {"dtype": "INT64", "shape": [1], "values": [0]},
        "temperatures": {"shape": [1], "values": [2]},
        "score_ids": integers(1, -1),
        "support_ids": integers(2, 0, 1),
    }
    call = {"loss": {"logprobs": {"outputs": ["REST_LOGP"], "top_k": 1}}, "inputs": inputs}
    request = {
        "call": call | {"gradients": {"weight": {}}},
        "as_values": True,
        "upstream": {"score_logp": {"dtype": "FLOAT64", "shape": [1, 2], "values": [1, 5]}},
    }
    reply = wire.call("Compute", request)
    wire.close()
    assert list(reply.outputs["top_ids"].values) == [3]
    for name, want in {"top_logp": [0.4], "score_logp": [2 / 6, 1], "rest_logp": [4 / 6]}.items():
        assert torch.tensor(reply.outputs[name].values).exp().tolist() == pytest.approx(want)
    assert list(reply.gradients["weight"].values) == pytest.approx([-1 / 12, 1 / 3, -1 / 4, 0])
