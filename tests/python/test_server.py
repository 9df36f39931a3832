"""The real server and the client, through their lives and their failures."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lossd
import lossd.torch
from cases import Run, flatten
from draws import Sizes, draw, plain_grpo, plain_logprobs
from servers import Server, run_lossd, wait_until


@pytest.fixture
def closed_port():
    """Ours for the test, with nothing listening."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved


def address_of(bound):
    return "{}:{}".format(*bound.getsockname())


def test_help_and_version():
    assert run_lossd("--version").stdout == f"lossd {lossd.__version__}\n"
    assert "serve" in run_lossd("--help").stdout
    assert "--workspace" in run_lossd("serve", "--help").stdout
    assert run_lossd().returncode != 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "tpu"], "--device: got 'tpu'"),
        (["--workspace", "big"], "--workspace: got 'big'"),
        (["--listen", "50051"], "want HOST:PORT"),
        (["--listen", "127.0.0.1:99999"], "want HOST:PORT"),
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--listen", "unix:/no/such/folder/socket"], "No such file"),
        (
            ["--listen", "127.0.0.1:0", "--device", "cuda:99"],
            "GPU" if torch.cuda.is_available() else "CUDA",
        ),
    ],
)
def test_bad_flags_are_named(flags, message):
    result = run_lossd("serve", *flags)
    assert result.returncode == 1
    assert message in result.stderr


def test_status_shows_the_device_and_what_is_held(own_client, device):
    case = plain_grpo().to(device, torch.bfloat16)
    _loss = case.call(case.leaves())
    shown = run_lossd("status", env=os.environ | {"LOSSD_ADDRESS": own_client.address}).stdout
    for text in (
        f"device     {device}",
        "open steps 1",
        "version 1  bfloat16 [131, 24]",
        "clients    1",
    ):
        assert text in shown
    assert ("onednn" if device == "cpu" else "cublas") in shown


@pytest.mark.parametrize("unix", [False, True])
def test_a_second_server_cannot_take_an_address(unix, tmp_path):
    with Server(listen=f"unix:{tmp_path}/socket" if unix else "127.0.0.1:0") as first:
        second = run_lossd("serve", "--device", "cpu", "--listen", first.address)
        assert second.returncode == 1
        assert first.address in second.stderr
        with lossd.connect(first.address):
            plain_grpo().check()


def test_an_unreachable_server_is_named(closed_port, monkeypatch):
    address = address_of(closed_port)
    with pytest.raises(lossd.Error, match=f"cannot reach lossd at {address}") as raised:
        lossd.connect(address)
    assert raised.value.code == "unavailable"
    assert address in run_lossd("status", address).stderr
    monkeypatch.setenv("LOSSD_ADDRESS", address)
    with pytest.raises(lossd.Error, match=address):
        plain_grpo().run()


def test_a_listener_that_never_answers_is_given_up_on(closed_port):
    closed_port.listen()
    with pytest.raises(lossd.Error, match=f"{address_of(closed_port)} did not answer"):
        lossd.connect(address_of(closed_port))


def test_the_environment_names_the_server_and_a_proxy_is_not_used(closed_port, monkeypatch):
    with Server() as server:
        monkeypatch.setenv("LOSSD_ADDRESS", server.address)
        monkeypatch.setenv("grpc_proxy", f"http://{address_of(closed_port)}")
        plain_grpo().check()
        assert "forwards   1" in run_lossd("status", server.address).stdout


def test_a_weight_is_sent_once_and_a_changed_one_is_never_stale(own_client, device):
    case = plain_logprobs().to(device, torch.float32)
    weight = torch.nn.Parameter(case.inputs["weight"])
    case = case.changed(weight=weight)

    def versions():
        case.check()
        return [head["version"] for head in own_client.status()["heads"]]

    assert versions() == versions() == [1]
    weight.data[case.inputs["ids"][0, 0], 3] += 1
    assert versions() == [2]
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.1, fused=True).step()
    assert versions() == [3]


def test_old_weights_do_not_pile_up_and_a_reference_stays(own_client, device):
    case = draw("FusedLinearDPOLoss").to(device, torch.float32)
    weights = [case.inputs["lin_weight"] + step for step in range(9)]
    for weight in weights:
        case.changed(lin_weight=weight).run()
    assert sorted(head["version"] for head in own_client.status()["heads"]) == [2, 8, 9, 10]


def test_backward_uses_its_forward_s_weight_or_raises(own_client, device):
    case = plain_grpo().to(device, torch.float32)
    inputs = case.leaves() | {"lin_weight": case.inputs["lin_weight"].clone().requires_grad_()}
    outputs = flatten(case.call(inputs))
    inputs["lin_weight"].data += 1
    case.call(inputs)
    outputs[0].backward(retain_graph=True)
    case.check(Run(outputs, {name: inputs[name].grad for name in case.trained}))
    with pytest.raises(lossd.Error, match="lin_weight: has changed since Forward"):
        outputs[0].backward()


def test_a_dropped_graph_frees_its_step(own_client, device):
    case = plain_grpo().to(device, torch.float32)
    loss = case.call(case.leaves())
    assert own_client.status()["kept_bytes"] > 0
    del loss
    own_client.wait_for(steps=0, kept_bytes=0)
    with torch.no_grad():
        _loss = case.call(case.leaves())
    own_client.wait_for(steps=0, kept_bytes=0, forwards=2)


def test_a_killed_client_s_memory_is_freed():
    program = """if True:
        import os, torch, lossd.torch
        out = lossd.torch.logprobs(torch.ones(3, 4, requires_grad=True), torch.ones(5, 4), torch.arange(3))
        os.kill(os.getpid(), 9)
    """  # noqa: E501
    with Server() as server, lossd.connect(server.address) as client:
        environment = os.environ | {"LOSSD_ADDRESS": server.address}
        assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -9
        want = {"forwards": 1, "leases": 1, "steps": 0, "kept_bytes": 0, "heads": []}
        wait_until(lambda: want.items() <= client.status().items())


def test_tensors_larger_than_one_message(device, client):
    """The head is 70 MB, and the hidden states and ids need several chunks too."""
    plain_logprobs(0, Sizes(2, 150, 1024, 17_001)).to(device, torch.float32).check()
    plain_grpo(0, Sizes(70, 1000, 8, 9)).to(device, torch.float32).check()


@pytest.mark.large
def test_a_head_larger_than_two_gibibytes(gpu, shared_server):
    weight = torch.randn(151_936, 4096, device=gpu).div_(30).requires_grad_()
    hidden, ids = (
        torch.randn(4, 4096, device=gpu),
        torch.tensor([0, 1, 151_934, 151_935], device=gpu),
    )
    (want,) = torch.autograd.grad(lossd.torch.logprobs(hidden, weight, ids).logp.sum(), weight)
    with lossd.connect(shared_server(gpu).address):
        (got,) = torch.autograd.grad(lossd.torch.logprobs(hidden, weight, ids).logp.sum(), weight)
    assert torch.equal(got, want)


def test_a_restart_between_the_passes_changes_nothing(device, tmp_path):
    address = f"unix:{tmp_path}/socket"
    case = draw("FusedLinearDPOLoss").to(device, torch.float32)
    inputs = case.leaves()
    with Server(device=device, listen=address) as first, lossd.connect(address):
        outputs = flatten(case.call(inputs))
        first.stop(signal.SIGKILL)
        with Server(device=device, listen=address):
            case.scalar(outputs).backward()
            case.check()
        with pytest.raises(lossd.Error, match="cannot reach"):
            case.run()
    case.check(Run(outputs, {name: inputs[name].grad for name in case.trained}))


def test_threads_share_a_client_or_the_engine(device, route):
    cases = [draw("FusedLinearDPOLoss", seed).to(device, torch.float32) for seed in range(60)]
    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda case: case.run(), cases))
    for case, run in zip(cases, runs, strict=True):
        case.check(run)


def test_a_stalled_server_times_out_and_then_serves_again():
    with Server() as server, lossd.connect(server.address, timeout=1):
        server.pause()
        with pytest.raises(lossd.Error, match="did not answer in time") as raised:
            plain_grpo().run()
        assert raised.value.code == "deadline_exceeded"
        server.resume()
        plain_grpo().check()


def press_ctrl_c_soon():
    """From a Python thread, which gets to run only if the call has released the GIL."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.parametrize("in_backward", [False, True])
def test_ctrl_c_ends_a_wait_for_the_server(in_backward, own_client, device):
    case = plain_grpo().to(device, torch.float32)
    loss, _ = case.call(case.leaves())
    own_client.server.pause()
    press_ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        try:
            loss.backward() if in_backward else case.run()
        finally:
            time.sleep(0.1)  # Python raises once autograd's thread has given up.
    own_client.server.resume()
    del loss
    case.check()
    own_client.wait_for(steps=0, kept_bytes=0)


def test_ctrl_c_ends_a_long_computation():
    """It would take minutes, so a server that went on with it would not answer the next call."""
    hidden, weight = torch.ones(2_000_000, 16), torch.ones(400_000, 16)
    ids = torch.zeros(len(hidden), dtype=torch.int32)

    def interrupt_and_carry_on():
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt), lossd.torch.execution(max_rows=64):
            lossd.torch.logprobs(hidden, weight, ids)
        plain_grpo().check()

    interrupt_and_carry_on()
    with Server() as server, lossd.connect(server.address, timeout=60):
        interrupt_and_carry_on()


def _call_in_child(pipe):
    try:
        pipe.send(lossd.torch.logprobs(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([0])))
    except lossd.Error as error:
        pipe.send(str(error))


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
def test_forked_workers_leave_the_parent_unharmed():
    case = plain_grpo()
    with Server() as server, lossd.connect(server.address):
        pending, _ = case.call(case.leaves())
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, multiprocessing_context="fork"
        )
        for _ in loader:
            case.check()
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=_call_in_child, args=(theirs,))
        child.start()
        assert "forked" in ours.recv()
        child.join()
        pending.backward()


def test_sigterm_ends_a_server_that_has_clients():
    with Server() as server, lossd.connect(server.address):
        plain_grpo().check()
        assert server.stop() == 0
        assert "shutting down" in server.log()


def test_frozen_weights_that_take_turns_at_one_address_are_sent_once(own_client, device):
    case = plain_logprobs().to(device, torch.float32)
    buffer = torch.empty_like(case.inputs["weight"])
    for turn in range(6):
        buffer.copy_(case.inputs["weight"] + turn % 2)
        case.call(case.inputs | {"weight": buffer})
    assert sorted(head["version"] for head in own_client.status()["heads"]) == [1, 2]


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
def test_a_forked_child_can_compute_in_process():
    case = plain_logprobs(0, Sizes(8, 32, 64, 2000))
    case.call(case.inputs)
    child = multiprocessing.get_context("fork").Process(target=case.call, args=(case.inputs,))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_server_whose_writes_were_held_up_still_ends_in_order():
    program = """if True:
        import sys, torch, lossd.torch
        lossd.connect(sys.argv[1], transport="grpc")
        weight = torch.ones(100_000, 512, requires_grad=True)
        while True:
            lossd.torch.logprobs(torch.ones(1, 512), weight, torch.zeros(1).long()).logp.backward()
            print(flush=True)
    """
    with Server("--drain-seconds=1") as server:
        command = [sys.executable, "-c", program, server.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
            assert trainer.stdout.readline()
            for how, seconds in [(signal.SIGSTOP, 0.1), (signal.SIGCONT, 0.02)] * 30:
                trainer.send_signal(how)
                time.sleep(seconds)
            trainer.kill()
        wait_until(lambda: " left" in server.log())
        assert server.stop() == 0
        assert "takes too long" not in server.log()
