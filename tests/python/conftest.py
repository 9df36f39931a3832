"""One suite for every device: a test that takes `device` runs on the CPU and on the GPU."""

import contextlib
import os
import subprocess

import pytest
import torch

import lossd
import skips
from servers import Server, wait_until

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_addoption(pluginmanager):
    pluginmanager.register(skips)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """No workers with a GPU, as some tests fill its memory and others measure what is free."""
    return 0 if torch.cuda.is_available() else None


def pytest_configure(config):
    # Workers and their servers inherit this. They keep all their OpenMP threads, so that races
    # still show, but a thread that waits for the others sleeps, and so frees its core.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LOSSD_")]:
        monkeypatch.delenv(name)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    return request.param


@pytest.fixture
def hopper(gpu):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return gpu


@pytest.fixture(scope="session")
def shared_server():
    """Gives the session's server for a device, which must survive all tests."""
    with contextlib.ExitStack() as stack:
        servers = {}

        def get(device):
            if device not in servers:
                servers[device] = stack.enter_context(Server(device=device))
            return servers[device]

        yield get
        assert [server.stop() for server in servers.values()] == [0] * len(servers)


@pytest.fixture
def client(shared_server, device):
    with lossd.connect(shared_server(device).address) as connected:
        yield connected


@pytest.fixture(params=["grpc", "shm", "cuda_ipc"])
def transport(request, device):
    if request.param == "cuda_ipc" and device == "cpu":
        pytest.skip("CUDA IPC carries no CPU tensors")
    return request.param


@pytest.fixture
def forced_client(shared_server, device, transport):
    """Runs a test over each transport."""
    with lossd.connect(shared_server(device).address, transport=transport) as connected:
        yield connected


@pytest.fixture(params=["local", "server"])
def route(request, device):
    """Runs a test in this process and through a server. Gives the client, or None."""
    return request.getfixturevalue("client") if request.param == "server" else None


@pytest.fixture
def own_client(device):
    """A client of a new server, for tests that count what it holds."""
    with Server(device=device) as server, lossd.connect(server.address) as connected:
        connected.server = server
        connected.wait_for = lambda **want: wait_until(
            lambda: want.items() <= connected.status().items()
        )
        yield connected


@pytest.fixture
def other_host():
    """A command prefix that runs in a network namespace, and this host's address from there."""
    name, near, far = (f"{kind}{os.getpid()}" for kind in ("lossd", "ln", "lf"))
    net = f"10.213.{os.getpid() % 250}"
    steps = (
        f"ip netns add {name}",
        f"ip link add {near} type veth peer name {far} netns {name}",
        f"ip addr add {net}.1/30 dev {near}",
        f"ip link set {near} up",
        f"ip -n {name} addr add {net}.2/30 dev {far}",
        f"ip -n {name} link set {far} up",
        f"ip -n {name} link set lo up",
    )
    try:
        if subprocess.run(" && ".join(steps), shell=True, capture_output=True).returncode:
            pytest.skip("needs iproute2 and the right to make network namespaces")
        yield ["ip", "netns", "exec", name], f"{net}.1"
    finally:
        subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True)
