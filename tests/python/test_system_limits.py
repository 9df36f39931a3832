"""A server meets its own limits before the system's, and outlasts a shortage."""

import contextlib
import queue
import resource
import secrets
import socket

import pytest

import lossd
from draws import Sizes, plain_grpo, plain_logprobs
from raw import CALL, Wire, fails
from scrapes import Watched
from servers import Server, free_port, run_lossd, wait_until

BY_LANES = Sizes(6, 1100, 384, 67)


def answers(server):
    with contextlib.suppress(lossd.Error), lossd.Client(server.address, transport="grpc"):
        return True


def test_clients_are_refused_by_name_while_those_before_have_room_for_their_lanes():
    with Server(prefix=["prlimit", "--nofile=40:80"]) as server, contextlib.ExitStack() as stack:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (80, 80)
        assert "the limit on open files (ulimit -n) allows only" in server.log()

        def fill():
            for _ in range(80):
                stack.enter_context(lossd.connect(server.address, transport="grpc"))
                plain_logprobs(0, BY_LANES).run()

        with pytest.raises(lossd.Error, match=r"--max-leases: .* limit on open files") as raised:
            fill()
        assert raised.value.code == "resource_exhausted"
        assert run_lossd("status", server.address).returncode == 0
        assert "refusing connections" not in server.log()
        stack.close()
        wait_until(lambda: answers(server))


def test_a_flood_of_connections_leaves_files_for_clients_and_scrapes():
    with Watched(prefix=["prlimit", "--nofile=80"]) as server, contextlib.ExitStack() as flood:
        host, port = server.address.split(":")
        with lossd.connect(server.address, transport="shm"):
            for _ in range(100):
                flood.enter_context(socket.create_connection((host, port)))
            wait_until(lambda: server.scrape().total("refused_connections_total") >= 40)
            scrape = server.scrape()
            assert 60 <= scrape.total("open_files") < scrape.total("open_files_limit") == 80
            assert server.log().count("refusing connections: 60 of 80 files are open") == 1
            plain_logprobs(0, BY_LANES).check()
        flood.close()
        wait_until(lambda: answers(server))


@pytest.mark.parametrize("unix", [False, True])
def test_a_server_that_ran_out_of_files_accepts_again(unix, tmp_path):
    with Server(listen=f"unix:{tmp_path}/socket" if unix else "127.0.0.1:0") as server:
        limit = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limit[1]))
        with socket.socket(socket.AF_UNIX if unix else socket.AF_INET) as waiting:
            host, port = server.address.split(":")
            waiting.connect(port if unix else (host, int(port)))
            wait_until(lambda: "refusing connections: Too many open files" in server.log())
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limit)
        with lossd.connect(server.address):
            plain_grpo().check()
    assert not (tmp_path / "socket").exists()


@pytest.mark.parametrize("host", ["localhost", "0.0.0.0", "[::]"])
def test_a_name_or_a_wildcard_is_reached_by_ipv4_and_taken_only_once(host, tmp_path):
    port = free_port()
    (tmp_path / "tokens").write_text(token := secrets.token_hex())
    with Server("--token-file", tmp_path / "tokens", listen=f"{host}:{port}"):
        lossd.Client(f"127.0.0.1:{port}", token=token).close()
        second = run_lossd(
            "serve", "--device=cpu", f"--listen=localhost:{port}", "--metrics-listen=off"
        )
        assert (second.returncode, "it is in use" in second.stderr) == (1, True)


def idle(wire, name):
    """A stream that never sends a message."""
    silence = queue.SimpleQueue()
    call = wire.call(name, iter(silence.get, None))
    call.add_done_callback(lambda _: silence.put(None))
    return call


@pytest.mark.parametrize("name", ["Forward", "Backward", "PutHead", "Share", "Lane"])
def test_idle_streams_are_limited_for_each_tenant(name, tmp_path):
    (tmp_path / "tokens").write_text("alice\nbob")
    with Server("--max-streams=6", "--token-file", tmp_path / "tokens") as server:
        wire = Wire(server.address, token="alice")
        room = 6 if name == "Lane" else 5  # The lease is a stream too.
        calls = [idle(wire, name) for _ in range(40)]
        wait_until(lambda: sum(not call.done() for call in calls) == room)
        with fails("RESOURCE_EXHAUSTED", "which is --max-streams") as raised:
            next(idle(wire, name))
        reason = dict(raised.value.trailing_metadata()).get("lossd-reason")
        assert reason == (None if name == "Lane" else "OVERLOADED")
        assert wire.call("Compute", {"call": CALL}).outputs
        with lossd.connect(server.address, token="bob"):
            plain_grpo().check()
        for call in calls:
            call.cancel()
        with lossd.connect(server.address, token="alice", transport="grpc"):
            plain_grpo().check()
        wire.close()
