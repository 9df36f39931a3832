"""A server that is shutting down: new work goes elsewhere, and open steps and sums finish."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lossd
import lossd.torch
from cases import Run, flatten, relative_error
from draws import plain_grpo
from servers import Server, wait_until
from summing import Trainer

# A server that waited this out would fail the test that waits for its exit.
LONG_DRAIN = "--drain-seconds=300"


class Replicas(list):
    """Servers on sockets, so that one can come back at its address."""

    def __init__(self, stack, addresses):
        self.stack, self.addresses = stack, addresses
        super().__init__(map(self.start, addresses))

    def start(self, address):
        server = Server(LONG_DRAIN, listen=address)
        self.stack.callback(server.stop, 9)
        return server

    def restart(self, index):
        assert self[index].stop() == 0
        self[index] = self.start(self.addresses[index])


@pytest.fixture
def replicas(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Replicas(stack, [f"unix:{tmp_path}/{name}" for name in "ab"])


def drain(server):
    """Returns once the server turns new clients away."""

    def refuses():
        try:
            lossd.Client(server.address, transport="grpc")
        except lossd.Error as error:
            assert "draining: the server is shutting down" in str(error)  # noqa: PT017
            return True

    server.process.terminate()
    wait_until(refuses)


def test_an_open_step_finishes_where_it_is_while_new_work_goes_elsewhere(replicas):
    case = plain_grpo()
    idle = lossd.Client(replicas.addresses, rank=0)
    with lossd.connect(replicas.addresses, rank=0) as client:
        inputs = case.leaves()
        outputs = flatten(case.call(inputs))
        drain(replicas[0])
        assert lossd.Client(replicas.addresses, rank=0).replica == replicas.addresses[1]
        with pytest.warns(lossd.LossdWarning, match=f"did not reach {replicas.addresses[0]}"):
            idle.put_head("teacher", torch.ones(3, 2))
        assert idle.replica == replicas.addresses[1]
        # The client learns of the drain from the end of any call.
        client.heads()
        case.check()
        case.scalar(outputs).backward()
        case.check(Run(outputs, {name: inputs[name].grad for name in case.trained}))
        assert replicas[0].process.wait(60) == 0
        assert client.status()["forwards"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_leaves_with_its_next_micro_batch(dtype, device, replicas):
    with lossd.connect(replicas.addresses, rank=0) as client:
        trainer = Trainer(0, device, dtype)
        with client.accumulate(trainer.weight):
            trainer.micro_batches(2)
            drain(replicas[0])
            trainer.micro_batches(1)
            assert replicas[0].process.wait(60) == 0
            trainer.micro_batches(2)
            assert client.status()["accumulators"] == 1
        trainer.micro_batches(1)
        trainer.check()
        assert client.status()["forwards"] == 3


def test_two_sums_leave_though_one_is_always_open(replicas):
    with lossd.connect(replicas.addresses, rank=0) as client:
        trainers = [Trainer(0), Trainer(1)]
        with client.accumulate(trainers[0].weight), client.accumulate(trainers[1].weight):
            for turn in (0, 1, None, 0, 0, 1, 0, 1):
                drain(replicas[0]) if turn is None else trainers[turn].micro_batches(1)
            assert replicas[0].process.wait(60) == 0
        for trainer in trainers:
            trainer.micro_batches(1)
            trainer.check()


def test_a_sum_outlasts_the_restart_of_the_only_server(replicas):
    with lossd.connect(replicas.addresses[0]) as client, ThreadPoolExecutor(1) as pool:
        trainer = Trainer(0)
        with client.accumulate(trainer.weight):
            trainer.micro_batches(2)
            drain(replicas[0])
            rest = pool.submit(trainer.micro_batches, 3)
            replicas.restart(0)
            rest.result()
        trainer.micro_batches(1)
        trainer.check()


def test_a_client_that_knows_nothing_of_drains_finishes_its_sum(replicas):
    pytest.importorskip("grpc")  # A GPU host may lack it, and still runs the other tests.
    from raw import CALL, Wire, fails

    def micro_batch(**accumulation):
        step = wire.stream("Forward", {"call": CALL})[0].result.step
        accumulation |= {"accumulator": 1, "input": "lin_weight"}
        begin = {"step": step, "upstream": {"loss": {"values": [1]}}, "accumulation": accumulation}
        return wire.stream("Backward", begin)[0].result.gradients

    def values(gradients):
        return torch.frombuffer(bytearray(gradients["lin_weight"].data), dtype=torch.float32)

    wire, idle = Wire(replicas.addresses[0]), Wire(replicas.addresses[0])
    one = values(micro_batch(terms=0, collect="FLOAT32"))
    micro_batch(terms=0)
    drain(replicas[0])
    for refused in (
        lambda: idle.stream("Forward", {"call": CALL}),
        lambda: idle.stream("PutHead", {"weight": CALL["inputs"]["lin_weight"]}),
        lambda: idle.call("Compute", {"call": CALL}),
    ):
        with fails("UNAVAILABLE", "draining:") as raised:
            refused()
        assert "lossd-draining" in dict(raised.value.trailing_metadata())
    micro_batch(terms=1)
    assert relative_error(values(micro_batch(terms=2, collect="FLOAT32")), 3 * one.double()) < 1e-6
    wire.close()
    idle.close()
    assert replicas[0].process.wait(60) == 0


def test_a_drain_that_runs_out_says_so():
    with Server("--drain-seconds=0.2") as server, lossd.connect(server.address):
        case = plain_grpo()
        _loss = case.call(case.leaves())
        assert server.stop() == 0
        assert "1 clients lose their open steps or sums" in server.log()


def test_rolling_restarts_lose_no_sum_and_no_step(replicas):
    stop = threading.Event()
    steps = [0] * 3

    def train(index):
        trainer = Trainer(index)
        while not stop.is_set():
            with client.accumulate(trainer.weight):
                trainer.micro_batches(2 + index)
            trainer.micro_batches(1)
            trainer.check()
            steps[index] += 1

    def all_take_a_step():
        before = list(steps)
        wait_until(
            lambda: (
                any(run.done() for run in runs)
                or all(now > then for now, then in zip(steps, before, strict=True))
            )
        )

    with lossd.connect(replicas.addresses, rank=0) as client, ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(train, index) for index in range(3)]
        try:
            for restart in range(10):
                all_take_a_step()
                replicas.restart(restart % 2)
            all_take_a_step()
        finally:
            stop.set()
        for run in runs:
            run.result()
    assert min(steps) > 10
