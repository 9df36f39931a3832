"""How tensors reach the server: every transport gives what the engine gives in this process."""

import contextlib
import dataclasses
import os
import resource
import socket
import subprocess
import sys
import threading

import pytest
import torch

import lossd
import lossd.torch
from cases import relative_error
from draws import Sizes, draw, plain_grpo, plain_logprobs
from servers import Server, wait_until

# Several lanes and several blocks of rows each way.
WIDE = Sizes(6, 1100, 384, 67)


def test_the_best_transport_is_chosen(client, device):
    plain_grpo().to(device, torch.float32).check()
    assert client.transport == ("shm" if device == "cpu" else "cuda_ipc")


def test_the_environment_forces_a_transport(shared_server, monkeypatch):
    address = shared_server("cpu").address
    monkeypatch.setenv("LOSSD_TRANSPORT", "grpc")
    with lossd.connect(address) as client:
        assert client.transport == "grpc"
    monkeypatch.setenv("LOSSD_TRANSPORT", "rdma")
    with pytest.raises(ValueError, match="transport: got 'rdma'"):
        lossd.connect(address)


def test_a_forced_transport_that_cannot_work_says_why(shared_server):
    cause = "the server computes on the CPU" if torch.cuda.is_available() else "has no GPU"
    with pytest.raises(
        lossd.Error, match=f"transport: cuda_ipc cannot work: .*{cause}.*grpc works"
    ):
        lossd.connect(shared_server("cpu").address, transport="cuda_ipc")


def test_tensors_may_be_on_another_device_than_the_server(gpu, shared_server):
    for server, tensors in (("cpu", gpu), (gpu, "cpu")):
        with lossd.connect(shared_server(server).address) as client:
            plain_grpo().to(tensors, torch.float32).check()
            assert client.transport == "shm"
    with lossd.connect(shared_server(gpu).address, transport="cuda_ipc"):
        plain_grpo().check()


@pytest.mark.parametrize("plan", ["auto", "recompute"])
@pytest.mark.parametrize(
    ("name", "seed"),
    [
        *[("FusedLinearGRPOLoss", seed) for seed in range(3)],
        ("FusedLinearDPOLoss", 0),
        ("FusedLinearORPOLoss", 0),
        ("divergence", 0),
        ("logprobs", 0),
    ],
)
def test_rows_that_overlap_their_transfer(name, seed, plan, device, shared_server):
    case = draw(name, seed, WIDE).to(device, torch.float32)
    with lossd.connect(shared_server(device).address, transport="grpc") as client:
        with lossd.torch.execution(plan=plan) as trace:
            first = case.check()
            again = case.run()
        assert client.traffic.sent > 8 << 20
    assert trace.forward[0].chunks >= 2
    for key, gradient in first.gradients.items():
        assert torch.equal(gradient, again.gradients[key])


@pytest.mark.parametrize(("width", "pieces"), [(2560, 4), (4096, 5)])
def test_wide_rows_go_in_shorter_pieces(width, pieces, device, shared_server):
    # With this many tokens, a GPU's work ahead covers only some of the rows.
    sizes = Sizes(2, 2450, width, 67 if device == "cpu" else 66_000)
    case = plain_logprobs(0, sizes).to(device, torch.bfloat16)
    case = dataclasses.replace(case, trained=("hidden",))
    with (
        lossd.connect(shared_server(device).address, transport="grpc"),
        lossd.torch.execution() as trace,
    ):
        case.check()
    assert trace.forward[0].chunks >= trace.backward[0].chunks == pieces


def test_large_inputs_and_outputs_of_every_kind(device, forced_client):
    """The terms and their upstream gradient are as large as the inputs."""
    p, q = (torch.rand(600, 4001, device=device) for _ in range(2))
    upstream = torch.randn_like(p)
    terms = lossd.torch.TVDLoss(reduction="none")(p.requires_grad_(), q)
    terms.backward(upstream)
    assert torch.allclose(terms, (p - q).abs() / 2)
    assert torch.allclose(p.grad, upstream * (p - q).sign() / 2)
    plain_logprobs(0, Sizes(2, 50, 1024, 5001)).to(device, torch.float32).check()
    plain_grpo(0, Sizes(70, 1000, 8, 9)).to(device, torch.float32).check()


def test_slices_are_read_and_their_neighbours_left_alone(device, forced_client):
    case = plain_logprobs().to(device, torch.float32)
    pool = torch.full((20_000,), torch.nan, device=device)
    views = {}
    for name, start in (("hidden", 1001), ("weight", 7003)):
        value = case.inputs[name]
        views[name] = pool[start : start + value.numel()].view(value.shape).copy_(value)
    before = pool.clone()
    case.changed(**views).check()
    assert torch.equal(pool.nan_to_num(7), before.nan_to_num(7))


def test_inputs_behind_a_slow_kernel_on_a_side_stream(gpu, shared_server):
    case = plain_logprobs(0, WIDE).to(gpu, torch.float32)
    want = case.run()
    for transport in ("grpc", "shm", "cuda_ipc"):
        hidden = torch.zeros_like(case.inputs["hidden"])
        weight = torch.zeros_like(case.inputs["weight"])
        torch.cuda.synchronize()
        with (
            lossd.connect(shared_server(gpu).address, transport=transport),
            torch.cuda.stream(torch.cuda.Stream()),
        ):
            torch.cuda._sleep(100_000_000)
            hidden.copy_(case.inputs["hidden"]).requires_grad_()
            weight.copy_(case.inputs["weight"])
            logp = lossd.torch.logprobs(hidden, weight, case.inputs["ids"].cpu()).logp
            hidden.data.fill_(torch.nan)
            upstream = torch.zeros_like(logp)
            torch.cuda._sleep(100_000_000)
            logp.backward(upstream.copy_(case.upstream[0]))
            assert torch.allclose(logp, want.outputs[0], atol=1e-5)
            assert relative_error(hidden.grad, want.gradients["hidden"].double()) < 1e-5


def run_trainer(program, address, prefix=(), **settings):
    environment = os.environ | {"LOSSD_ADDRESS": address, **settings}
    command = [*prefix, sys.executable, "-c", program]
    return subprocess.run(command, env=environment, cwd=os.path.dirname(__file__)).returncode


def test_expandable_segments(gpu, shared_server):
    program = """if True:
        import lossd, torch, draws
        with lossd.connect(transport="cuda_ipc"):
            draws.plain_grpo(0, draws.Sizes(6, 1100, 384, 67)).to("cuda", torch.bfloat16).check()
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    """
    setting = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert run_trainer(program, shared_server(gpu).address, **setting) == 0


def test_a_killed_client_s_shared_memory_is_freed(own_client, device):
    program = f"""if True:
        import os, torch, draws
        case = draws.plain_logprobs(0, draws.Sizes(6, 1100, 384, 67)).to("{device}", torch.float32)
        out = case.call(case.leaves())
        os.kill(os.getpid(), 9)
    """
    own = own_client.status()["shared_bytes"]
    assert run_trainer(program, own_client.address) == -9
    own_client.wait_for(forwards=1, shared_bytes=own, steps=0, leases=1, heads=[])


def test_shared_memory_is_reused_and_grows(own_client, device):
    sizes = []
    for length in (100, 1100, 1000, 100, 1100):
        plain_logprobs(0, WIDE._replace(length=length)).to(device, torch.float32).run()
        sizes.append(own_client.status()["shared_bytes"])
    assert sizes[1] >= 6 * 1100 * 384 * 4
    assert sizes[2] == sizes[3] == sizes[4] <= sizes[1]


def test_regions_take_nothing_from_a_tenant_s_limit(device):
    """The hidden states fill most of it, and another client has as large a region, idle."""
    case = plain_logprobs(0, Sizes(1, 1400, 1024, 3)).to(device, torch.float32)
    with Server("--max-tenant-size=8M", device=device) as server:
        clients = []
        for _ in range(2):
            clients.append(lossd.connect(server.address))
            case.check()
        assert 1400 * 4096 < clients[0].status()["shared_bytes"] <= 8 << 20
        clients[1].put_head("large", case.inputs["hidden"][0])
        for client in clients:
            client.close()


@pytest.mark.parametrize("limit", ["--max-shared-size", "ulimit -f"])
def test_a_region_that_cannot_be_made_fails_only_a_forced_transport(limit):
    case = plain_logprobs(0, WIDE)
    with Server(*([f"{limit}=4M"] if limit.startswith("--") else [])) as server:
        if limit == "ulimit -f":
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
        with lossd.connect(server.address) as client:
            assert client.transport == "shm"
            case.check()
            plain_logprobs(0, Sizes(1, 2, 1024, 1500)).check()
        with (
            lossd.connect(server.address, transport="shm"),
            pytest.raises(lossd.Error, match=limit),
        ):
            case.run()


def test_a_unix_socket_passes_shared_memory_through_its_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with (
        Server(listen=f"unix:{folder}/s") as server,
        lossd.connect(server.address, transport="shm"),
    ):
        plain_grpo().check()
        wait_until(lambda: sorted(os.listdir(folder)) == ["s", "s.lock"])


class Balancer:
    """Sends its first connection to one server, and all others to another."""

    def __init__(self, first, rest):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self.listener.getsockname())
        threading.Thread(target=self.serve, args=(first, rest), daemon=True).start()

    def serve(self, target, rest):
        while True:
            near, _ = self.listener.accept()
            host, port = target.split(":")
            far, target = socket.create_connection((host, int(port))), rest
            for pair in ((near, far), (far, near)):
                threading.Thread(target=self.pump, args=pair, daemon=True).start()

    @staticmethod
    def pump(source, sink):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def test_lanes_that_reach_another_replica_fall_back_to_one_connection(shared_server):
    with Server() as other:
        balancer = Balancer(shared_server("cpu").address, other.address)
        with lossd.connect(balancer.address, transport="grpc"):
            plain_logprobs(0, WIDE).check()


def test_another_host_gets_no_shared_memory(other_host):
    program = """if True:
        import lossd, pytest, draws
        with pytest.raises(lossd.Error, match="shm cannot work: the client is on another host"):
            lossd.connect(transport="shm")
        assert lossd.connect().transport == "grpc"
        draws.plain_logprobs(0, draws.Sizes(6, 1100, 384, 67)).check()
    """
    prefix, host = other_host
    with Server("--insecure", listen=f"{host}:0") as server:
        assert run_trainer(program, server.address, prefix) == 0
        with lossd.connect(server.address) as client:
            assert client.transport == "shm"


def test_a_forward_can_run_beside_the_trainer(device, route):
    case = plain_logprobs().to(device, torch.float32)

    def in_the_background(inputs):
        return lossd.torch.submit(lossd.torch.logprobs, **inputs).result()

    case.check(case.run(in_the_background))
    with torch.no_grad():
        assert not in_the_background(case.leaves()).logp.requires_grad
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(in_the_background(case.inputs).logp, case.call(case.inputs).logp)
    with pytest.raises(ValueError, match="want a token id"):
        in_the_background(case.inputs | {"ids": case.inputs["ids"] + 1000})
    pending = lossd.torch.submit(lossd.torch.logprobs, **case.inputs)
    case.inputs["hidden"] += 1
    with pytest.raises(ValueError, match="changed in place"):
        pending.result()


def test_submit_returns_while_the_server_is_busy(own_client, device):
    case = plain_logprobs().to(device, torch.float32)
    own_client.server.pause()
    pending = lossd.torch.submit(lossd.torch.logprobs, **case.inputs)
    assert not pending.done()
    own_client.server.resume()
    assert torch.equal(pending.result().logp, case.call(case.inputs).logp)
