"""What a real server tells its operators: series, log lines and `lossd status`."""

import contextlib
import itertools
import json
import math
import re
import socket
import subprocess

import pytest
import torch

import lossd
import lossd.torch
import reference
from cases import flatten
from draws import NAMES, Sizes, draw, plain_grpo, plain_logprobs
from lossd._command import PROGRAM
from scrapes import Watched
from servers import run_lossd, wait_until


def close(value):
    return pytest.approx(float(value), rel=1e-4, abs=1e-6)


@pytest.fixture(scope="module")
def server():
    with Watched("--max-runs", "1000") as running:
        yield running


@pytest.fixture
def run(server, request):
    """Connects under a run of the test's own."""
    with lossd.connect(server.address, run=request.node.name):
        yield request.node.name


def test_grpo_gives_every_policy_series(server, run):
    case = plain_grpo(sizes=Sizes(4, 30, 24, 131)).changed(
        advantages=torch.tensor([1, -1, -2, -0.5])
    )
    loss, kl, clip_ratio = case.run().outputs
    given = case.inputs
    live = given["attention_mask"] != 0
    logits = reference.logits(given["_input"], given["lin_weight"], given["bias"])
    logp = reference.pick(logits.log_softmax(-1), given["selected_token_ids"], live)
    ratio = (logp - given["old_per_token_logps"]).exp()[live]
    advantage = given["advantages"][:, None].expand_as(live)[live]
    want = {
        "loss": loss.detach(),
        "kl": kl,
        "clip_ratio": clip_ratio,
        "clip_ratio_low": ((ratio < 0.8) & (advantage < 0)).float().mean(),
        "clip_ratio_high": ((ratio > 1.2) & (advantage > 0)).float().mean(),
        "entropy": torch.distributions.Categorical(logits=logits).entropy()[live].mean(),
    }
    assert 0 < want["clip_ratio_low"] != want["clip_ratio_high"] > 0
    scrape = server.scrape()
    for name, value in want.items():
        assert scrape.total(name, run=run) == close(value), name
        assert scrape.mean(name, run) == close(value), name
    assert scrape.total("run_tokens_total", run=run) == live.sum()
    assert scrape.total("importance_ratio_sum", run=run) == close(ratio.sum())
    buckets = [
        (float(labels["le"]), count)
        for name, labels, count in scrape.samples
        if name == "lossd_importance_ratio_bucket" and labels["run"] == run
    ]
    assert len(buckets) == 20
    assert buckets == [(bound, (ratio <= bound).sum()) for bound, _ in buckets]


@pytest.mark.filterwarnings("ignore:.*num_items_in_batch. unread")
@pytest.mark.parametrize("loss_type", ["dapo", "cispo", "bnpo"])
def test_micro_batches_average_to_their_whole_batch(server, run, loss_type):
    case = plain_grpo(sizes=Sizes(6, 9, 24, 131), loss_type=loss_type)
    loss, kl, clip_ratio = (output.detach() for output in case.expected().outputs)
    items = case.inputs["attention_mask"].sum()
    for rows in (slice(0, 1), slice(1, 6)):
        inputs = case.leaves()
        part = {
            name: value if name in ("lin_weight", "bias") else value[rows]
            for name, value in inputs.items()
        }
        case.call(part | {"num_items_in_batch": items})
    scrape = server.scrape()
    for name, value in {"loss": loss, "kl": kl, "clip_ratio": clip_ratio}.items():
        assert scrape.mean(name, run) == close(value), name
    assert scrape.total("run_steps_total", run=run) == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "name", [name for name in NAMES if name not in ("logprobs", "divergence", "FusedCETVDLoss")]
)
def test_every_loss_gives_its_loss_as_a_mean(server, run, name, seed):
    case = draw(name, seed)
    want = case.expected().outputs[0].detach()
    case.call(case.leaves())
    scrape = server.scrape()
    tokens = scrape.total("run_tokens_total", run=run)
    if case.options.get("reduction") in ("sum", "none"):
        want = want.sum() / tokens
    items = case.inputs.get("num_items_in_batch")
    if items is not None and case.options.get("loss_type", "dapo") in ("dapo", "cispo", "vespo"):
        want = want * items / tokens
    assert scrape.mean("loss", run) == close(want)
    assert scrape.total("non_finite_total", run=run) == 0


def test_preferences_are_averaged_over_pairs(server, run):
    margins = []
    for seed, sizes in ((0, Sizes(2, 40, 24, 131)), (2, Sizes(12, 3, 24, 131))):
        *_, chosen, rejected = draw("FusedLinearCPOLoss", seed, sizes).run().outputs
        margins.append(chosen - rejected)
    margins = torch.cat(margins)
    scrape = server.scrape()
    assert scrape.mean("margin", run) == close(margins.mean())
    assert 0 < scrape.mean("accuracy", run) == close((margins > 0).float().mean())


def test_kto_gives_the_gap_between_its_sides(server, run):
    labels = torch.tensor([True, False, False, False])
    case = draw("FusedLinearKTOLoss", sizes=Sizes(4, 9, 24, 131))
    *_, chosen, rejected = case.changed(preference_labels=labels).run().outputs
    assert server.scrape().mean("margin", run) == close(chosen - rejected / 3)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_gives_its_token_accuracy(server, run, reduction):
    logits = torch.eye(5, requires_grad=True)
    loss = lossd.torch.CrossEntropyLoss(reduction=reduction, return_token_accuracy=True)
    loss(logits, torch.tensor([0, 1, 2, 0, -100]))
    assert server.scrape().mean("accuracy", run) == 0.75


def test_reports_count_once_and_evaluation_stays_out_of_averages(server, run):
    for tokens, kl in ((100, 0.5), (300, -0.1)):
        plain_logprobs(outputs=("logp", "entropy")).run()
        lossd.report(tokens=tokens, kl=kl, entropy=2.0)
    wait_until(lambda: server.scrape().total("run_steps_total", run=run) == 2)
    with torch.no_grad():
        case = plain_grpo()
        _, kl, _ = flatten(case.call(case.inputs))
    scrape = server.scrape()
    assert scrape.mean("kl", run) == close(0.05)
    assert scrape.mean("entropy", run) == 2
    assert scrape.total("run_tokens_total", run=run) == 400
    assert scrape.total("kl", run=run) == close(kl)


@pytest.mark.parametrize("case", [plain_grpo(), plain_logprobs()], ids=["grpo", "logprobs"])
def test_nan_is_counted_and_spoils_no_sum(server, run, case):
    case.run()
    hidden = case.inputs[case.trained[0]].clone()
    hidden[0, 0, 0] = math.nan
    case.changed(**{case.trained[0]: hidden}).run()
    scrape = server.scrape()
    assert scrape.total("non_finite_total", run=run) == 1
    sums = [value for name, _, value in scrape.samples if name.endswith(("_total", "_sum"))]
    assert all(map(math.isfinite, sums))


def test_a_step_with_nothing_live_leaves_the_latest_values(server, run):
    case = plain_grpo()
    _, kl, _ = case.run().outputs
    case.changed(attention_mask=torch.zeros(4, 9)).run()
    assert server.scrape().total("kl", run=run) == close(kl)


def test_service_series_add_up(device):
    case = plain_logprobs().changed(mask=torch.arange(36).view(4, 9) < 30).to(device, torch.float32)
    case.upstream[0][0] = 0
    with Watched(device=device) as server, lossd.connect(server.address, transport="grpc"):
        for _ in range(3):
            case.run()
        done = {"method": "Backward", "loss": "logprobs", "code": "OK"}
        wait_until(lambda: server.scrape().values("requests_total", **done) == [3])
        scrape = server.scrape()
    assert scrape.total("tokens_total", loss="logprobs") == 3 * 30
    assert scrape.total("skipped_rows_total", method="Forward") == 3 * 6
    assert scrape.total("skipped_rows_total", method="Backward") == 3 * 9
    assert scrape.total("flops_total") == 3 * (30 + 2 * 21) * 2 * 24 * 131
    weight = 131 * 24 * 4
    assert scrape.total("head_cache_bytes") == weight
    assert scrape.total("head_cache_misses_total") == 1
    assert scrape.total("head_cache_hits_total") == 2
    assert 3 * weight < scrape.total("transport_bytes_total", direction="sent") < 4 * weight
    assert scrape.total("stage_duration_seconds_count", stage="compute") == 6
    stages = scrape.total("stage_duration_seconds_sum")
    assert 0 < stages <= scrape.total("request_duration_seconds_sum", loss="logprobs")
    assert 0 < scrape.total("memory_used_bytes") < scrape.total("memory_limit_bytes")
    assert (scrape.total("leases"), scrape.total("queue_depth")) == (1, 0)
    assert scrape.total("rank_up") == scrape.total("build_info", version=lossd.__version__) == 1


def test_runs_are_capped_and_expire():
    with Watched("--max-runs", "2") as server:
        for name in ('a"\\', "b\n" * 10, "c"):
            with lossd.connect(server.address, run=name):
                plain_grpo().check()
        scrape = server.scrape()
        assert len(scrape.values("kl")) == scrape.total("runs") == 2
        assert scrape.total("dropped_steps_total") == 1
        subprocess.run(["promtool", "check", "metrics"], input=scrape.text.encode(), check=True)
    with Watched("--run-idle-seconds", "0.2") as server, lossd.connect(server.address):
        plain_grpo().run()
        wait_until(lambda: "run=" not in server.scrape().text)


def test_a_taken_metrics_address_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = "{}:{}".format(*taken.getsockname())
        result = run_lossd("serve", "--listen", "127.0.0.1:0", "--metrics-listen", address)
    assert result.returncode == 1
    assert f"cannot serve metrics on {address}" in result.stderr


def test_a_taken_default_metrics_address_is_a_warning():
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # then it is taken already
            stack.enter_context(socket.create_server(("127.0.0.1", 9464)))
        command = [PROGRAM, "serve", "--device", "cpu", "--listen", "127.0.0.1:0"]
        server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        log = "".join(itertools.takewhile(lambda line: "listening" not in line, server.stderr))
        assert "warning cannot serve metrics on 127.0.0.1:9464" in log
        assert server.poll() is None


def test_json_logs_have_one_line_for_a_slow_call():
    with Watched("--log-format", "json", "--slow-seconds", "0") as server:
        with lossd.connect(server.address, run="night"):
            plain_grpo().run()
        server.stop()
        lines = [json.loads(line) for line in server.log().splitlines()]
    assert all(re.fullmatch(r"[\d-]{10}T[\d:.]{12}Z", line["time"]) for line in lines)
    (forward,) = (line for line in lines if line["message"] == "Forward was slow")
    (backward,) = (line for line in lines if line["message"] == "Backward was slow")
    for line in (forward, backward):
        assert (line["level"], line["run"], line["loss"]) == ("warning", "night", "grpo")
        assert 0 < line["compute"] <= line["seconds"]
    assert forward["request_id"]
    assert forward["tokens"] == 30


def test_status_watch_shows_runs_and_rates_and_outlasts_the_server(tmp_path):
    pages = tmp_path / "pages"
    with Watched() as server, pages.open("w") as file:
        command = [PROGRAM, "status", server.address, "--watch=0.05"]
        watch = subprocess.Popen(command, stdout=file)
        try:
            with lossd.connect(server.address, run="night") as client:
                client.put_head("teacher", torch.zeros(7, 8))
                busy = r"throughput .* [1-9]\d* tokens/s"
                wait_until(lambda: plain_grpo().run() and re.search(busy, pages.read_text()))
                _, kl, clip_ratio = plain_grpo().run().outputs
            wait_until(
                lambda: re.search(rf"night .* {kl:.4g} .* {clip_ratio:.2%}", pages.read_text())
            )
            assert re.search(r"memory +\S+ of \S+", pages.read_text())
            assert "  teacher  version 1  float32 [7, 8]" in pages.read_text()
            server.stop()
            wait_until(lambda: "does not answer" in pages.read_text())
        finally:
            watch.terminate()
            watch.wait()
