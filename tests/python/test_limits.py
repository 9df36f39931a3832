"""The server's limits, overload and fairness, and the file that can set its flags."""

import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lossd
import lossd.torch
from draws import Sizes, plain_grpo, plain_logprobs
from raw import CALL, Wire, fails, with_input
from servers import Server, run_lossd, wait_until


def exhausted(message):
    return pytest.raises(lossd.Error, match=message, check=lambda e: e.code == "resource_exhausted")


def test_each_limit_is_named_and_the_server_carries_on():
    flags = "--max-tokens=100 --max-hidden=64 --max-vocab=500 --max-request-size=100K --max-steps=2"
    with Server(*flags.split(), "--max-heads=1", "--max-leases=1") as server:
        client = lossd.connect(server.address)
        for sizes, flag in (
            (Sizes(1, 101, 8, 9), "--max-tokens: hidden has 101 positions"),
            (Sizes(1, 2, 65, 9), "--max-hidden: weight has 65 columns"),
            (Sizes(1, 2, 8, 501), "--max-vocab: weight has 501 rows"),
            (Sizes(1, 2, 64, 500), "--max-request-size: the request has 125KiB"),
        ):
            with exhausted(flag):
                plain_logprobs(0, sizes).run()
        with exhausted("--max-vocab: _input has 501 columns"):
            lossd.torch.CrossEntropyLoss()(torch.ones(1, 501), torch.tensor([0]))
        with exhausted("--max-leases"):
            lossd.Client(server.address)
        for _ in range(2):
            client.put_head("one", torch.ones(3, 2))
        with exhausted("--max-heads"):
            client.put_head("two", torch.ones(3, 2))
        case = plain_logprobs(0, Sizes(1, 100, 64, 300))
        waiting = [case.call(case.leaves()) for _ in range(2)]
        with exhausted("--max-steps: 2 steps"):
            case.run()
        waiting.pop().logp.sum().backward()
        case.check()
        client.close()


def test_a_tenant_s_bytes_are_counted_until_they_are_freed():
    with Server("--max-tenant-size=100K") as server, lossd.connect(server.address) as client:
        weight = torch.ones(1000, 16)
        client.put_head("one", weight)
        with exhausted("--max-tenant-size: 62.5KiB more, beside 62.5KiB"):
            client.put_head("two", weight)
        client.drop_head("one")
        client.put_head("two", weight)


def test_cached_weights_count_once_while_steps_or_streams_pin_them():
    def put(value):
        weight = {"shape": [5000, 2], "values": [value] * 10_000}
        more, replies = wire.open("PutHead", {"begin": {"lease": wire.lease, "weight": weight}})
        next(replies)
        return next(replies).head.id, lambda: (more.put(None), list(replies))

    def forward(head):
        return wire.stream("Forward", {"call": with_input("lin_weight", {"head": head})})[0].result

    with Server("--max-tenant-size=100K") as server:
        wire = Wire(server.address)
        first, unpin = put(1)
        steps = [forward(first).step for _ in range(5)]
        unpin()
        _, unpin = put(2)
        with fails("RESOURCE_EXHAUSTED", "overloaded: with 39.06KiB more"):
            put(3)
        for step in steps:
            wire.stream("Backward", {"step": step})
        third, _ = put(3)
        large = {"shape": [10_000, 2], "streamed": True}
        call = CALL | {"inputs": {"_input": large, "lin_weight": {"head": third}}}
        with fails("RESOURCE_EXHAUSTED", "--max-tenant-size: the request has 117.2KiB"):
            wire.stream("Forward", {"call": call})
        wire.close()


def test_huge_requests_are_refused_under_a_cap_on_memory_and_time():
    """Nothing is allocated or computed for them, or the server would die or run out of memory."""

    def streamed(*shape):
        return {"shape": shape, "streamed": True}

    def refused(flag, name, first):
        with fails("RESOURCE_EXHAUSTED", flag):
            list(wire.call(name, iter([first]), timeout=60))

    with Server() as server:
        wire, pid = Wire(server.address), server.process.pid
        lease = {"lease": wire.lease}
        step = wire.stream("Forward", {"call": CALL})[0].result.step
        data = int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
        resource.prlimit(pid, resource.RLIMIT_DATA, (data + (256 << 20),) * 2)
        resource.prlimit(pid, resource.RLIMIT_CPU, (10, 10))
        for name, tensor, flag in (
            ("_input", streamed(2**24, 2**16), "--max-request-size"),
            ("_input", {"shape": [2**30, 2], "packed_rows": 0}, "--max-tokens"),
            ("_input", {"shape": [2**30, 0, 2]}, "--max-tokens"),
            ("target", streamed(2**45), "--max-request-size"),
            ("lin_weight", streamed(2**30, 2), "--max-vocab"),
            ("lin_weight", streamed(2, 2**30), "--max-hidden"),
        ):
            call = with_input(name, tensor)
            refused(flag, "Forward", {"begin": lease | {"call": call}})
            with fails("RESOURCE_EXHAUSTED", flag):
                inline = with_input(name, tensor | {"streamed": False})
                wire.call("Compute", {"call": inline}, timeout=60)
        for named in ({}, {"name": "huge"}):
            for weight, flag in (
                (streamed(2**22, 2**16), "--max-request-size"),
                (streamed(2**30, 2), "--max-vocab"),
                (streamed(2, 2**30), "--max-hidden"),
            ):
                refused(flag, "PutHead", {"begin": lease | named | {"weight": weight}})
        backward = {"step": step, "upstream": {"loss": streamed(2**45)}}
        refused("--max-request-size", "Backward", {"begin": lease | backward})
        refused("--max-request-size", "Share", lease | {"kind": "SHM", "bytes": 2**62})
        assert wire.call("Compute", {"call": CALL}).outputs
        wire.close()


def test_overload_is_retried_by_the_client():
    case = plain_grpo()
    with Server("--max-queue=1") as server, lossd.connect(server.address, transport="grpc"):
        loss, _ = case.call(case.leaves())
        wire = Wire(server.address)
        begin = {
            "lease": wire.lease,
            "call": with_input("_input", {"shape": [2, 2], "streamed": True}),
        }
        stalled = wire.call(
            "Forward", iter([{"begin": begin | {"route": {"send_by_lanes": True}}}])
        )
        next(stalled)
        with fails("RESOURCE_EXHAUSTED", "overloaded: you have 1 calls under way", "OVERLOADED"):
            wire.call("Compute", {"call": CALL})
        with ThreadPoolExecutor(4) as pool:
            backward = pool.submit(loss.backward)
            runs = [pool.submit(case.run) for _ in range(3)]
            wait_until(lambda: server.log().count("overloaded") > 8)
            assert not backward.done()
            stalled.cancel()
            backward.result()
            for run in runs:
                case.check(run.result())
        wire.close()


def test_a_huge_request_does_not_starve_small_ones():
    hidden, weight = torch.ones(2_000_000, 16), torch.ones(400_000, 16)

    def huge():
        with pytest.raises(lossd.Error), lossd.torch.execution(max_rows=64):
            lossd.torch.logprobs(hidden, weight, torch.zeros(len(hidden), dtype=torch.int32))

    with Server() as server, lossd.connect(server.address, timeout=30) as client:
        thread = threading.Thread(target=huge)
        thread.start()
        wait_until(lambda: client.traffic.sent > hidden.nbytes)
        for seed in range(5):
            plain_grpo(seed).check()
        assert thread.is_alive()
        assert client.status()["forwards"] == 5
        server.stop(signal.SIGKILL)
        thread.join()


def test_sigterm_lets_calls_finish_within_the_drain():
    with Server("--drain-seconds=2") as server:
        wire = Wire(server.address)
        call = with_input("_input", {"shape": [2, 2], "streamed": True})
        begin = {"lease": wire.lease, "call": call, "route": {"send_by_lanes": True}}
        prompt, stalled = (wire.call("Forward", iter([{"begin": begin}])) for _ in range(2))
        lane = {"transfer": next(prompt).transfer}
        next(stalled)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "shutting down" in server.log())
        wire.stream("Lane", lane, {"chunk": {"tensor": "_input", "data": "A" * 22 + "=="}})
        assert next(prompt).result.outputs
        assert server.process.wait(60) == 0
        wire.close()


def test_a_call_waits_for_a_server_that_is_restarting(tmp_path):
    address = f"unix:{tmp_path}/socket"
    with Server(listen=address) as first, lossd.connect(address), ThreadPoolExecutor(1) as pool:
        first.stop()
        run = pool.submit(plain_grpo().check)
        time.sleep(0.5)
        with Server(listen=address):
            run.result()


@pytest.mark.parametrize("size", ['"4GiB"', "'4 gib'", '"4G"', "4294967296"])
def test_a_config_file(size, tmp_path):
    path = tmp_path / "lossd.toml"
    lines = [
        "\ufeff# settings",
        f"workspace = {size}",
        "max_vocab = 9",
        'listen = "x"',
        "insecure = false",
    ]
    path.write_bytes("\r\n".join(lines).encode())
    with Server("--config", path) as server, lossd.connect(server.address) as client:
        assert client.status()["workspace_bytes"] == 4 << 30
        with exhausted("limit of 9"):
            plain_grpo().run()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('device = "cpu"\n\nworkspce = "1G"', "line 3: unknown key 'workspce'"),
        ("workspace = 4GiB", "line 1: "),
        ('\nworkspace = "big"', "line 2: --workspace: got 'big'"),
        ("max-queue = 0", "line 1: --max-queue: got 0"),
        ('max-queue = "many"', "line 1: "),
        ("max-queue = 1\nmax_queue = 2", "line 2: repeats max-queue"),
        ('log-level = "loud"', "line 1: --log-level"),
        ("[server]\nx = 1", "line 1: got the table [server]"),
        ('[head]\nteacher = "/no/such"', "/no/such: cannot be read"),
        ('head = ["teacher=/no/such"]', "/no/such: cannot be read"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "lossd.toml").write_text(text)
    flags = ("--listen=127.0.0.1:0", "--metrics-listen=off", "--config", tmp_path / "lossd.toml")
    result = run_lossd("serve", *flags)
    assert result.returncode == 1
    assert message in result.stderr
