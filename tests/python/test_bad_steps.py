"""A bad step names its token: in a warning in process, and in a server's log and status."""

import json
import math
import re
import warnings

import pytest
import torch

import lossd
import lossd.torch
from draws import NAMES, draw, plain_grpo, plain_logprobs
from lossd._trainers.ratios import StepRatios
from scrapes import Watched

pytestmark = pytest.mark.filterwarnings("ignore:.*(padded with zeros|num_items_in_batch. unread)")

ALICE, BOB = "a" * 32, "b" * 32


def warned(function):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", lossd.BadStepWarning)
        function()
    return [str(each.message) for each in seen if each.category is lossd.BadStepWarning]


def spoilt(case, name, index, change):
    value = case.inputs[name].clone()
    value[index] += change
    return case.changed(**{name: value})


def where(case, sequence, position):
    token_id = case.inputs["selected_token_ids"][sequence, position]
    return f"at sequence {sequence}, position {position}, token id {token_id}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokens = tmp_path_factory.mktemp("tokens") / "tokens"
    tokens.write_text(f"{ALICE}\n{BOB}\n")
    with Watched("--log-format", "json", "--token-file", tokens) as running:
        yield running


@pytest.fixture
def run(server, request):
    """A client of rank 3 under a run of the test's own, with its log lines and its summary."""
    name = request.node.name
    with lossd.connect(server.address, run=name, rank=3, token=ALICE) as client:
        client.name = name
        client.lines = lambda: [
            line
            for line in map(json.loads, server.log().splitlines())
            if line["message"] == "bad step" and line["run"] == name
        ]
        client.summary = lambda: next(r for r in client.status()["runs"] if r["name"] == name)
        yield client


@pytest.mark.parametrize("plan", ["keep", "row_chunks", "recompute"])
@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("_input", math.nan, "logp is nan"),
        ("old_per_token_logps", -12, r"ratio is \S+e\+05"),
        ("old_per_token_logps", 12, r"ratio is \S+e-06"),
        ("old_per_token_logps", math.nan, "old_per_token_logps is nan"),
        ("ref_per_token_logps", -math.inf, "ref_per_token_logps is -inf"),
    ],
)
def test_in_process_one_warning_names_the_token(name, change, text, plan, device, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    case = spoilt(plain_grpo(), name, (2, 6), change).to(device, torch.float32)
    with lossd.torch.execution(plan=plan):
        (message,) = warned(case.run)
    assert re.fullmatch(f"bad step on rank 5: {text} {where(case, 2, 6)}", message)


@pytest.mark.parametrize("name", NAMES)
def test_every_loss_warns_of_nan_and_only_then(name, device):
    case = draw(name).to(device, torch.float32)
    assert warned(case.run) == []
    (message,) = warned(spoilt(case, case.trained[0], ..., math.nan).run)
    assert " is nan at sequence " in message


def test_masked_tokens_and_banned_ones_are_no_fault():
    case = spoilt(plain_grpo(), "_input", (1, 8), math.nan)
    assert warned(spoilt(case, "old_per_token_logps", (2, 8), -12).run) == []
    assert warned(plain_logprobs().changed(bias=torch.arange(131.0).fmod(2).log()).run) == []


def test_the_worst_ratio_is_named_though_sequences_without_an_advantage_are_scored_last():
    case = plain_grpo(beta=0.0).changed(advantages=torch.tensor([0.0, 1, -1, 1]))
    for index, change in ((1, 1), -9), ((3, 4), 14), ((0, 2), -10):
        case = spoilt(case, "old_per_token_logps", index, change)
    (message,) = warned(case.run)
    assert message.endswith(where(case, 3, 4))


def test_a_sequences_advantage_is_blamed_on_its_first_token():
    case = spoilt(plain_grpo(beta=0.0), "advantages", 2, math.nan)
    assert warned(case.run) == [f"bad step on rank 0: advantages is nan {where(case, 2, 0)}"]


def test_an_overflow_in_the_formula_names_no_token():
    case = spoilt(plain_grpo(), "ref_per_token_logps", (0, 0), 200)
    assert warned(case.run) == ["bad step on rank 0: loss is inf"]


def test_the_log_has_one_line_for_each_cause_and_the_status_the_latest_five(run):
    case = plain_grpo()
    case.run()
    for position in range(6):
        assert warned(spoilt(case, "old_per_token_logps", (1, position), -12).run) == []
    spoilt(case, "_input", (3, 2), math.nan).run()
    ids = case.inputs["selected_token_ids"]
    keys = ("rank", "step", "cause", "quantity", "sequence", "position", "token_id")
    outlier, *_, nan = run.lines()
    assert [outlier[key] for key in keys] == [3, 2, "ratio_outlier", "ratio", 1, 0, ids[1, 0]]
    assert [nan[key] for key in keys] == [3, 8, "non_finite", "logp", 3, 2, ids[3, 2]]
    summary = run.summary()
    assert (summary["ratio_outliers"], summary["non_finite"]) == (6, 1)
    latest = summary["bad_steps"]
    assert [step["position"] for step in latest] == [2, 3, 4, 5, 2]
    assert latest[-1]["request_id"] == nan["request_id"] != outlier["request_id"]


def test_tenants_with_one_run_name_see_only_their_own_tokens(server, run):
    spoilt(plain_grpo(), "_input", (0, 0), math.nan).run()
    with lossd.connect(server.address, run=run.name, token=BOB) as other:
        lossd.report(tokens=1, kl=math.inf)
        (summary,) = other.status()["runs"]
    assert [(s["quantity"], s["token_id"]) for s in summary["bad_steps"]] == [("kl", -1)]
    assert [step["quantity"] for step in run.summary()["bad_steps"]] == ["logp"]


def test_the_extremes_outlast_a_healthy_step(server, run):
    case = plain_grpo()
    with torch.no_grad():
        given = [
            case.inputs[name] for name in ("_input", "lin_weight", "selected_token_ids", "bias")
        ]
        case = case.changed(old_per_token_logps=lossd.torch.logprobs(*given).logp)
    spoilt(spoilt(case, "old_per_token_logps", (0, 1), -3), "old_per_token_logps", (2, 0), 2).run()
    case.run()
    scrape = server.scrape()
    assert scrape.total("importance_ratio_max", run=run.name) == pytest.approx(math.exp(3), 1e-5)
    assert scrape.total("importance_ratio_min", run=run.name) == pytest.approx(math.exp(-2), 1e-5)
    assert run.lines() == []


@pytest.mark.parametrize("each", ["token", "sequence"])
def test_the_sampler_mismatch_is_in_nats_a_token_without_masked_ratios(server, run, each):
    case = plain_grpo()
    live = case.inputs["attention_mask"] != 0
    log_ratio = torch.linspace(-1, 2, 36).view(4, 9)[:, : 9 if each == "token" else 1]
    log_ratio[1] = -math.inf
    case.inputs["vllm_is_ratio"] = log_ratio.exp()
    case.run()
    live[1] = False
    want = log_ratio[live[:, : log_ratio.shape[1]]].abs().sum() / live.sum()
    assert server.scrape().mean("sampler_mismatch", run.name) == pytest.approx(float(want), 1e-5)


@pytest.mark.parametrize("plan", ["keep", "row_chunks", "recompute"])
def test_the_share_without_a_gradient_is_that_of_the_hidden_gradient(server, run, plan):
    case = plain_grpo(beta=0.0).changed(advantages=torch.tensor([0.0, 1, -1, 1]))
    with lossd.torch.execution(plan=plan):
        gradient = case.run().gradients["_input"][case.inputs["attention_mask"] != 0]
    want = float((gradient == 0).all(-1).double().mean())
    assert 9 / 30 < server.scrape().mean("no_gradient_share", run.name) == pytest.approx(want)


def test_a_trainers_own_values_keep_their_names_and_are_bounded(server, run):
    lossd.report(reward=torch.tensor(0.5), grad_norm=math.inf, **{'a/b "c"': -2, "x\n} 1\n": 3})
    scrape = server.scrape()
    for name, value in {"reward": 0.5, "grad_norm": math.inf, r"a/b \"c\"": -2}.items():
        assert scrape.values("trainer_value", run=run.name, name=name) == [value]
    assert (run.summary()["steps"], run.summary()["non_finite"]) == (0, 0)
    lossd.report(**{f"v{index}": index for index in range(28)})
    for values, text in (
        ({"reward": 1, "more": 1}, "values: got the new name 'more', want at most 32"),
        ({"": 1}, "values: got an empty name"),
        ({"\ud800": 1}, "want text"),
        ({"reward": "high"}, "reward: got 'high', want one number"),
        ({"kl": 1}, "tokens: got None"),
    ):
        with pytest.raises(lossd.InvalidArgumentError, match=text):
            lossd.report(**values)
    scrape = server.scrape()
    assert len(scrape.values("trainer_value", run=run.name)) == 32
    assert scrape.values("trainer_value", run=run.name, name="reward") == [0.5]


def add_micro_batches(ratios):
    """The worst live ratio is that of sequence 3, position 1."""
    ids, mask = torch.arange(6).view(2, 3), torch.tensor([[1, 1, 0], [1, 1, 1]])
    ratios.add(torch.tensor([[0.0, 0.1, math.nan], [-8, 0, 0]]), mask, ids)
    ratios.add(torch.tensor([[0.0, 0, 50], [0, 12, 0]]), mask, ids + 10)


def test_a_trainers_ratios_fill_the_same_series_and_name_their_token(server, run):
    add_micro_batches(ratios := StepRatios())
    lossd.client.report_step(10, None, {}, ratios.fields())
    scrape = server.scrape()
    for bound, count in {"0.1": 1, "1.001": 8, "1.2": 9, "+Inf": 10}.items():
        assert scrape.total("importance_ratio_bucket", run=run.name, le=bound) == count
    assert scrape.total("importance_ratio_max", run=run.name) == pytest.approx(math.exp(12))
    assert scrape.total("importance_ratio_min", run=run.name) == pytest.approx(math.exp(-8))
    (line,) = run.lines()
    assert [line[key] for key in ("rank", "sequence", "position", "token_id")] == [3, 3, 1, 14]


def test_a_trainers_outlier_warns_in_process():
    messages = warned(lambda: add_micro_batches(StepRatios()))
    assert messages[-1].endswith("ratio is 1.63e+05 at sequence 3, position 1, token id 14")


def test_a_sharded_server_names_the_token_once():
    case = spoilt(plain_grpo(), "old_per_token_logps", (1, 3), -12)
    with Watched(device="cpu,cpu") as sharded, lossd.connect(sharded.address):
        case.run()
        token_id = case.inputs["selected_token_ids"][1, 3]
        (line,) = re.findall("bad step .*", sharded.log())
    assert line.endswith(f"sequence=1 position=3 token_id={token_id}")
