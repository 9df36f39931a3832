"""How ranks start, join, fail and end."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lossd
import lossd.torch
from draws import plain_grpo
from lossd._command import PROGRAM
from servers import Server, devices, free_port, pause, run_lossd, stat_of, wait_until

SECRET = "a secret of the tests' own"


def ranks_of(process):
    """The processes that it has started, in the order of their ranks."""
    found = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)

    def rank(pid):
        return int(re.search(r"--rank=(\d+)", Path(f"/proc/{pid}/cmdline").read_text())[1])

    return sorted(map(int, found.stdout.split()), key=rank)


def gone(pid):
    try:
        return stat_of(pid)[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret"
    path.write_text(SECRET + "\n")
    return path


@pytest.fixture
def start(secret):
    """Starts a host of a group. What is left of it is killed afterwards."""
    started = []

    def run(*flags, prefix=(), secret=secret, **variables):
        command = [*prefix, PROGRAM, "serve", "--metrics-listen=off", "--listen=127.0.0.1:0"]
        command += [f"--group-secret-file={secret}", *flags]
        environment = os.environ | variables
        started.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        )
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def logged(process, pattern):
    return next(found for line in process.stderr if (found := re.search(pattern, line)))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_rank_that_is_lost_in_mid_request(how, phase, device):
    ranks, timeout = (3, 2) if device == "cpu" else (2, 5)
    hidden = torch.randn(6000, 32, device=device, requires_grad=True)
    weight = torch.randn(6000, 32, device=device, requires_grad=True)
    with (
        Server(f"--rank-timeout-seconds={timeout}", device=devices(device, ranks)) as server,
        lossd.connect(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        others = ranks_of(server.process)

        def strike(under_way):
            wait_until(under_way)
            os.kill(others[-1], how)
            wait_until(lambda: not client.status()["ranks"][-1]["healthy"])
            return [rank["healthy"] for rank in client.status()["ranks"]]

        def score():
            return lossd.torch.logprobs(hidden, weight, torch.arange(6000, device=device)).logp

        if phase == "forward":
            # Blocks of one row make it last, and it is among their collectives.
            call = lossd.torch.execution(max_rows=1)(score)
            health = pool.submit(strike, lambda: "all_gather" in str(client.status()))
        else:
            call = score().sum().backward
            pause(others[-1])
            health = pool.submit(strike, lambda: client.status()["steps"] == 0)
        with pytest.raises(lossd.Error) as failure:
            call()
        assert failure.value.code == "unavailable"
        assert health.result() == [True] * (ranks - 1) + [False]
        assert (hidden.grad, weight.grad) == (None, None)
        assert server.process.wait(30) == 1
        assert f"has lost rank {ranks - 1}" in server.log()
        assert all(map(gone, others))


def test_health_turns_off_when_an_idle_rank_dies():
    grpc = pytest.importorskip("grpc")
    health = pytest.importorskip("grpc_health.v1.health_pb2")
    stubs = pytest.importorskip("grpc_health.v1.health_pb2_grpc")
    with Server(device="cpu,cpu") as server:
        channel = grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])
        changes = stubs.HealthStub(channel).Watch(health.HealthCheckRequest())
        assert next(changes).status == health.HealthCheckResponse.SERVING
        os.kill(ranks_of(server.process)[0], signal.SIGKILL)
        assert next(changes).status == health.HealthCheckResponse.NOT_SERVING
        assert server.process.wait(30) == 1
        channel.close()


def test_no_rank_outlives_a_killed_leader():
    with Server(device="cpu,cpu,cpu") as server:
        others = ranks_of(server.process)
        assert len(others) == 2
        pause(others[0])
        server.stop(signal.SIGKILL)
        wait_until(lambda: all(map(gone, others)))


def test_a_signal_to_all_ranks_ends_the_group_cleanly():
    with Server(device="cpu,cpu,cpu") as server:
        others = ranks_of(server.process)
        for pid in others:
            os.kill(pid, signal.SIGTERM)
        with lossd.connect(server.address):
            plain_grpo().check()
        assert server.stop() == 0
        assert all(map(gone, others))
        assert "critical" not in server.log()


def test_no_rank_ever_holds_a_whole_head_or_gradient():
    hidden, weight = torch.randn(4, 1024), torch.randn(98_304, 1024, requires_grad=True)
    with (
        Server(device="cpu,cpu,cpu,cpu") as server,
        lossd.connect(server.address, transport="grpc", connections=1),
    ):
        plain_grpo().check()
        pids = [server.process.pid, *ranks_of(server.process)]
        before = [peak_bytes(pid) for pid in pids]
        lossd.torch.logprobs(hidden, weight, torch.arange(4)).logp.sum().backward()
        # A quarter of the weight, and a quarter of its gradient.
        for pid, start in zip(pids, before, strict=True):
            assert 0.45 * weight.nbytes < peak_bytes(pid) - start < 0.95 * weight.nbytes


def test_hosts_join_in_any_order_and_strangers_do_not(start, secret, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    group = (f"--rendezvous={address}", "--world-size=4")
    # An editor's copy of the secret, and the group from the environment.
    (tmp_path / "copy").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    variables = {"LOSSD_RENDEZVOUS": address, "LOSSD_WORLD_SIZE": "4", "LOSSD_RANK": "1"}
    early = start("--device=cpu,cpu", secret=tmp_path / "copy", **variables)
    leader = start("--device=cpu", *group)
    logged(leader, "rank 1 has joined")

    with socket.create_connection(address.split(":")) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        logged(leader, "turned a caller away.*another protocol")
    (tmp_path / "other").write_text("not the secret of the group")
    for process, cause in (
        (start("--device=cpu", *group, "--rank=3", secret=tmp_path / "other"), "another secret"),
        (start("--device=cpu", group[0], "--world-size=5", "--rank=3"), "got 5, want 4"),
        (start("--device=cpu", *group, "--rank=1"), "--rank: got 1, which has joined"),
    ):
        assert cause in process.communicate(timeout=60)[1]
        assert process.returncode == 1

    late = start("--device=cpu", *group, "--rank=3")
    with lossd.connect(logged(leader, r"listening on (\S+)")[1]):
        plain_grpo().check()
    leader.terminate()
    assert [process.wait(30) for process in (leader, early, late)] == [0, 0, 0]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_every_host_exits_when_one_is_lost(how, victim, start):
    group = (f"--rendezvous=127.0.0.1:{free_port()}", "--world-size=3", "--rank-timeout-seconds=2")
    hosts = [start("--device=cpu", f"--rank={rank}", *group) for rank in range(3)]
    logged(hosts[0], "listening on")
    hosts.pop(victim).send_signal(how)
    assert [host.wait(30) for host in hosts] == [1, 1]


def test_ranks_in_two_network_namespaces(start, other_host):
    prefix, host = other_host
    group = (f"--rendezvous={host}:{free_port()}", "--world-size=3")
    start("--device=cpu,cpu", "--rank=1", *group, prefix=prefix)
    leader = start("--device=cpu", *group)
    with lossd.connect(logged(leader, r"listening on (\S+)")[1]):
        plain_grpo().check()


@pytest.mark.parametrize("rank", [0, 1])
def test_waiting_for_the_group_has_a_limit(rank, start):
    group = (f"--rendezvous=127.0.0.1:{free_port()}", "--world-size=2", f"--rank={rank}")
    process = start("--device=cpu", *group, "--join-seconds=0.5")
    assert "--join-seconds: after 0.5 s" in process.communicate(timeout=60)[1]
    assert process.returncode == 1


def test_a_signal_ends_the_wait_for_the_group(start):
    leader = start("--device=cpu,cpu", f"--rendezvous=127.0.0.1:{free_port()}", "--world-size=3")
    logged(leader, "waiting for")
    leader.terminate()
    assert leader.wait(30) == 0


def test_a_failure_to_listen_leaves_no_rank_behind():
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as taken:
        listen = f"--listen=127.0.0.1:{taken.getsockname()[1]}"
        # It returns only once all have closed their output.
        result = run_lossd("serve", "--device=cpu,cpu", "--metrics-listen=off", listen)
    assert (result.returncode, "cannot listen" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device=cpu,cuda:0", "want a list of GPUs by number, or of CPUs alone"),
        ("--device=auto,auto", "want a list of GPUs by number"),
        ("--device=cpu,", "--device: got ''"),
        ("--device=cpu,cpu --world-size=1", "--world-size: got 1, want 2"),
        ("--device=cpu --world-size=2", "--rendezvous: got none"),
        ("--device=cpu,cpu --world-size=3 --rank=2", "--rank: got 2, want 0 to 1"),
        ("--device=cpu --world-size=2 --rendezvous=127.0.0.1:0", "--group-secret-file: got none"),
        ("--device=cpu --rendezvous=127.0.0.1:0 --group-secret-file=/dev/null", "at least 16"),
        ("--device=cpu --rendezvous=localhost --group-secret-file={secret}", "want HOST:PORT"),
    ],
)
def test_a_group_that_cannot_be_is_refused(flags, message, secret):
    result = run_lossd("serve", *flags.format(secret=secret).split())
    assert result.returncode == 1
    assert message in result.stderr
