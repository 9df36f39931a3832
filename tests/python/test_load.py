"""lossd-load against a real server, and against one whose replies are spoilt on the way."""

import contextlib
import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import lossd
from lossd._command import PROGRAM
from scrapes import Watched
from servers import wait_until

ROOT = Path(__file__).resolve().parents[2]
LOAD = PROGRAM.with_name("lossd-load")
SMALL = {"tokens": 37, "hidden": 24, "vocab": 131, "warmup": 0, "duration": 0.3, "device": "cpu"}
PROTO = (ROOT / "proto/lossd/v1/losses.proto").read_text()
LOSSES = re.findall(r"^    \w+Options (\w+) = ", PROTO, re.MULTILINE)


def command(**flags):
    words = [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | flags).items()]
    return [LOAD, *words]


def load(status=0, **flags):
    result = subprocess.run(command(**flags, json="-"), capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout or "{}") | {"text": result.stderr}


@pytest.fixture
def server():
    with Watched() as running:
        yield running


@pytest.mark.parametrize(
    ("heads", "gradients"), [("named", "hidden"), ("named", "none"), ("plain", "all")]
)
def test_every_loss_and_type_agrees_with_the_reference(shared_server, device, heads, gradients):
    result = load(
        address=shared_server(device).address,
        device=device,
        loss=",".join(LOSSES),
        dtype="float32,bfloat16,float16",
        sweep="loss,dtype",
        heads=heads,
        gradients=gradients,
        ragged=0.6,
        duration=0.001,
    )
    assert len(result["runs"]) == 3 * 20
    assert all(run["checked"] > 0 for run in result["runs"])
    assert (result["errors"], result["wrong"]) == (0, 0)


def test_the_figures_are_the_servers(server):
    result = load(address=server.address, concurrency=3, transport="grpc", run="sizing")
    calls = {"method": "Backward", "code": "OK"}
    wait_until(lambda: server.scrape().total("requests_total", **calls) == result["requests"])
    scrape = server.scrape()
    assert result["statuses"] == {"OK": result["requests"]}
    assert (
        result["tokens"]
        == 37 * result["requests"]
        == scrape.total("run_tokens_total", run="sizing")
    )
    assert result["tokens_per_second"] == pytest.approx(result["tokens"] / result["seconds"])
    hidden_and_gradient = 2 * result["tokens"] * 24 * 2
    moved = result["gigabytes_per_second"] * result["seconds"] * 1e9
    assert hidden_and_gradient <= moved <= scrape.total("transport_bytes_total")
    latency, stages = result["latency_ms"], result["stages_ms"]
    assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert sum(stage["mean"] for stage in stages.values()) == pytest.approx(
        latency["mean"], rel=0.05
    )
    computing = scrape.total("stage_duration_seconds_sum", stage="compute")
    assert stages["compute"]["mean"] * result["requests"] / 1e3 == pytest.approx(computing)
    assert re.search(r"^latency +[\d.]+ ", result["text"], re.MULTILINE)
    assert scrape.total("heads") == 0


def test_a_mix_survives_head_swaps_and_cancellations(server):
    result = load(
        address=server.address,
        loss="grpo:3,distil_jsd",
        transport="grpc,shm",
        concurrency=4,
        swap_heads=0.02,
        cancel=0.3,
        check_every=1,
        duration=3,
    )
    assert (result["errors"], result["wrong"]) == (0, 0)
    assert set(result["statuses"]) == {"OK", "CANCELLED"}
    assert result["checked"] == result["statuses"]["OK"]
    assert result["head_swaps"] > 1
    requests = {(each["loss"], each["transport"]): each["requests"] for each in result["workloads"]}
    assert len(requests) == 4
    assert requests["grpo", "shm"] > requests["distil_jsd", "grpc"] > 0
    wait_until(lambda: server.scrape().total("open_steps") == 0)


def test_arrivals_do_not_wait_for_a_slow_server(server):
    """So the same seed plans the same ones, and their wait is part of their latency."""
    flags = {"address": server.address, "rate": 20_000, "concurrency": 1}
    fast, slow = (load(**flags, tokens=tokens) for tokens in (37, 3000))
    planned = fast["requests"] + fast["unsent"]
    assert planned == slow["requests"] + slow["unsent"] == pytest.approx(6000, rel=0.05)
    assert slow["unsent"] > 0
    assert slow["latency_ms"]["max"] > slow["stages_ms"]["late"]["max"] > 0


def test_a_sweep_in_process_needs_no_server():
    result = load(
        in_process="true", tokens="8,16", sweep="tokens", concurrency="1,2", duration=0.01
    )
    labels = [f"tokens={tokens} concurrency={clients}" for tokens in (8, 16) for clients in (1, 2)]
    assert [run["label"] for run in result["runs"]] == labels
    assert all(label in result["text"] for label in labels)
    assert result["requests"] == sum(run["requests"] for run in result["runs"])


@contextlib.contextmanager
def spoiling(address, method, spoil):
    """The address of a proxy that passes `method`'s replies through `spoil`."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def relay(requests, _):
                for reply in channel.stream_stream(details.method)(requests):
                    yield spoil(reply) if details.method.endswith(method) else reply

            return grpc.stream_stream_rpc_method_handler(relay)

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        proxy = grpc.server(ThreadPoolExecutor(16), [Handler()])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            proxy.stop(0).wait()


def zero_some(reply):
    """The middle of a long reply lies within its one long tensor."""
    middle = len(reply) // 2
    return reply if len(reply) < 1000 else reply[:middle] + bytes(200) + reply[middle + 200 :]


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("Forward", {"loss": "logprobs", "tokens": 400}, "logp["),
        (
            "Backward",
            {"loss": "linear_cross_entropy", "tokens": 16, "hidden": 64},
            "input's gradient",
        ),
        (
            "Backward",
            {"tokens": 2, "vocab": 16, "hidden": 64, "gradients": "all"},
            "weight's gradient",
        ),
    ],
)
def test_a_wrong_reply_ends_in_status_2(server, method, flags, message):
    flags = flags | {"transport": "grpc", "heads": "plain", "duration": 0.01}
    with spoiling(server.address, method, lambda reply: reply) as address:
        assert load(address=address, **flags)["checked"] > 0
    with spoiling(server.address, method, zero_some) as address:
        result = load(2, address=address, **flags)
    assert result["wrong"] == result["checked"] > 0
    assert message in result["text"]


def test_failed_requests_are_counted_by_status_and_logged():
    with Watched("--workspace", "1") as server:
        result = load(1, address=server.address, run="starved", duration=0.01)
        count = result["requests"]
        wait_until(lambda: server.log().count("Forward failed") == count)
        assert re.search(r"failed request_id=\S+ run=starved code=RESOURCE_EXHAUSTED", server.log())
        assert (
            server.scrape().total("requests_total", loss="grpo", code="RESOURCE_EXHAUSTED") == count
        )
    assert result["statuses"] == {"RESOURCE_EXHAUSTED": result["errors"]}
    assert result["latency_ms"]["p50"] is None


def test_an_interrupt_gives_the_results_so_far_and_drops_the_heads(server, tmp_path):
    path = tmp_path / "results.json"
    with subprocess.Popen(command(address=server.address, duration=600, json=path)) as process:
        try:
            wait_until(lambda: server.scrape().values("tokens_total"))
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert json.loads(path.read_text())["requests"] > 0
    with lossd.connect(server.address) as client:
        assert not client.heads()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loss": "ppo"}, "--loss: got 'ppo', want one of logprobs, grpo"),
        ({"loss": "grpo:0"}, "--loss: got '0'"),
        ({"loss": "dpo", "tokens": 1}, "at least 2"),
        ({"tokens": "4k"}, "--tokens: got '4k'"),
        ({"dtype": "int8"}, "--dtype: got 'int8'"),
        ({"duration": "nan"}, "--duration: got 'nan'"),
        ({"concurrency": 0}, "--concurrency: got '0'"),
        ({"sweep": "colour"}, "--sweep"),
        ({"device": "tpu"}, "--device: got 'tpu'"),
    ],
)
def test_bad_flags_are_named(flags, message):
    assert message in load(1, in_process="true", **flags)["text"]


def test_the_manual_lists_every_flag():
    shown = subprocess.run([LOAD, "--help"], capture_output=True, text=True, check=True).stdout
    manual = (ROOT / "docs/load.md").read_text()
    flags = set(re.findall(r"--[a-z-]+", shown)) - {"--help", "--version"}
    assert flags <= set(re.findall(r"`(--[a-z-]+)", manual))


def test_it_feeds_the_training_metrics_only_under_a_name(server):
    load(address=server.address, loss="grpo")
    assert "run=" not in server.scrape().text
    load(address=server.address, loss="grpo", run="shown")
    assert server.scrape().total("run_steps_total", run="shown") > 0
