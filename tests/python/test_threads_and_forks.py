"""Threads, forks and signals at any moment give an answer or an error, in process too."""

import contextlib
import os
import signal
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
from draws import plain_grpo
from servers import Server, wait_until
from summing import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")


@pytest.fixture(autouse=True)
def _eager_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def on_threads(work, count=4):
    with ThreadPoolExecutor(count) as pool:
        return [run.result() for run in [pool.submit(work) for _ in range(count)]]


def endless_call():
    """It would take minutes."""
    hidden, weight = torch.ones(2_000_000, 16), torch.ones(400_000, 16)
    with lossd.torch.execution(max_rows=64):
        lossd.torch.logprobs(hidden, weight, torch.zeros(len(hidden), dtype=torch.int32))


@contextlib.contextmanager
def default_ctrl_c():
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job ignores it.
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c_until_done(call):
    while not call.done():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.05)


def in_a_child(work):
    """What `work` returns in a forked child, as text, or the code of its error."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            torch.set_num_threads(1)
            os.write(theirs, str(work()).encode())
        except lossd.Error as error:
            os.write(theirs, error.code.encode())
        finally:
            os._exit(0)
    os.close(theirs)
    assert os.waitpid(child, 0)[1] == 0
    with open(ours) as answer:
        return answer.read()


@pytest.mark.parametrize("tied", [False, True])
def test_threads_share_an_accumulate_block(tied, device, client):
    trainer = Trainer(0, device, tied=tied)
    for _ in range(4):
        with client.accumulate(trainer.weight):
            on_threads(lambda: trainer.micro_batches(4))
            assert client.status()["accumulators"] == 1
        trainer.micro_batches(1)
        trainer.check()


def test_threads_have_a_block_each_on_one_weight(device, client):
    def accumulate():
        with client.accumulate(trainer.weight):
            trainer.micro_batches(2)
        trainer.micro_batches(1)

    trainer = Trainer(0, device)
    for _ in range(10):
        on_threads(accumulate)
        trainer.check()
        assert client.status()["accumulators"] == 0


def test_threads_differentiate_one_graph(device, route):
    case = plain_grpo().to(device, torch.float32)
    inputs = case.leaves()
    outputs = flatten(case.call(inputs))
    leaves = [inputs[name] for name in case.trained]
    for gradients in on_threads(lambda: torch.autograd.grad(outputs[0], leaves, retain_graph=True)):
        case.check(Run(outputs, dict(zip(case.trained, gradients, strict=True))))


@pytest.mark.parametrize("served", [False, True])
def test_ctrl_c_ends_the_calls_of_all_threads(served):
    with contextlib.ExitStack() as stack:
        stack.enter_context(default_ctrl_c())
        if served:
            server = stack.enter_context(Server())
            stack.enter_context(lossd.connect(server.address))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        for call in [lossd.torch.submit(endless_call), pool.submit(endless_call)]:
            press_ctrl_c_until_done(call)
            with pytest.raises(lossd.Error, match="interrupted"):
                call.result()
        plain_grpo().check()


def test_a_handler_that_is_set_during_another_thread_s_call_stays():
    case = plain_grpo()
    with (
        default_ctrl_c(),
        Server() as server,
        lossd.connect(server.address),
        ThreadPoolExecutor(1) as pool,
    ):
        server.pause()
        call = pool.submit(case.run)
        time.sleep(0.3)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.raise_signal(signal.SIGINT)
        server.resume()
        case.check(call.result())
        with open("/proc/self/status") as status:
            ignored = next(line.split()[1] for line in status if line.startswith("SigIgn"))
        assert int(ignored, 16) >> (signal.SIGINT - 1) & 1


def test_a_program_ends_cleanly_in_the_middle_of_calls():
    """Its calls wait for a server, compute in process, and wait for their turn at `submit`."""
    program = """if True:
        import os, signal, sys, threading, time, torch, lossd.torch
        small = torch.ones(3, 16), torch.ones(5, 16), torch.arange(3)
        endless = torch.ones(2_000_000, 16), torch.ones(400_000, 16), torch.zeros(2_000_000).int()
        client = lossd.Client(sys.argv[1])
        head = client.put_head("head", small[1])
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        threading.Thread(target=client.status, daemon=True).start()
        with lossd.torch.execution(max_rows=64):
            for arguments in [endless, (small[0], head, small[2])] * 3:
                lossd.torch.submit(lossd.torch.logprobs, *arguments)
        time.sleep(0.5)
        sys.exit(3)
    """
    with Server() as server:
        command = [sys.executable, "-c", program, server.address, str(server.process.pid)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 3, ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_child_that_is_forked_during_another_thread_s_call_does_not_hang():
    case = plain_grpo()
    loss, _ = case.call(case.leaves())
    with default_ctrl_c():
        pending = lossd.torch.submit(endless_call)
        try:
            time.sleep(1)
            assert in_a_child(lambda: len(case.check().outputs)) == str(
                len(case.expected().outputs)
            )
            assert in_a_child(pending.result) == "failed_precondition"
            # The step shares its workspace with the call, if that had begun.
            assert in_a_child(loss.backward) in ("failed_precondition", "None")
        finally:
            press_ctrl_c_until_done(pending)


def test_a_signal_handler_may_call_lossd_or_fork_during_a_call():
    case, answers = plain_grpo(), []

    def handler(number, frame):
        answers.append(in_a_child(case.run))
        with pytest.raises(lossd.Error, match="from a signal handler"):
            loss.backward(retain_graph=True)
        server.resume()
        with torch.enable_grad():
            case.check()

    before = signal.signal(signal.SIGUSR1, handler)
    with Server() as server, lossd.connect(server.address, timeout=60):
        inputs = case.leaves()
        outputs = flatten(case.call(inputs))
        loss = outputs[0]
        server.pause()
        alarm = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1))
        alarm.start()
        loss.backward(retain_graph=True)
        alarm.cancel()  # Without the handler, the signal would kill pytest.
    signal.signal(signal.SIGUSR1, before)
    assert answers == ["failed_precondition"]
    case.check(Run(outputs, {name: inputs[name].grad for name in case.trained}))


@pytest.mark.parametrize("family", ["ipv4", "unix"])
def test_a_killed_client_s_lease_ends_while_its_forked_worker_lives(family, tmp_path):
    program = """if True:
        import os, sys, lossd
        client = lossd.connect(sys.argv[1])
        os.kill(os.getpid(), 9) if os.fork() else sys.stdin.read()
    """
    (tmp_path / "link").symlink_to(tmp_path)
    with Server(listen=f"unix:{tmp_path}/s" if family == "unix" else "127.0.0.1:0") as server:
        address = server.address.replace(f"{tmp_path}/", f"{tmp_path}/link/")
        command = [sys.executable, "-c", program, address]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as trainer:
            assert trainer.wait(60) == -9
            client = lossd.Client(server.address, transport="grpc")
            wait_until(lambda: {"leases": 1, "shared_bytes": 0}.items() <= client.status().items())
