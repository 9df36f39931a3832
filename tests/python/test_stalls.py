"""A link or a server that stalls: nothing but a call waits for it, and no call beyond its limit."""

import contextlib
import gc
import threading

import pytest
import torch

import lossd
import lossd.torch
from draws import Sizes, plain_grpo, plain_logprobs
from servers import Server, wait_until
from summing import Trainer

# Its hidden states go in the call's own stream, and are many times what a Unix socket buffers.
CLOGGING = plain_logprobs(0, Sizes(1, 900, 1024, 3))


@pytest.fixture
def server(tmp_path):
    with Server(listen=f"unix:{tmp_path}/socket") as started:
        yield started


def connect(server, **options):
    client = lossd.connect(server.address, transport="grpc", **options)
    for _ in range(3):  # gRPC widens its window, until only the socket holds a write back.
        CLOGGING.call(CLOGGING.inputs)
    return client


@contextlib.contextmanager
def stalled(server):
    """Fails if the block could end only once the stall had."""
    resumed = threading.Timer(20, server.resume)
    server.pause()
    resumed.start()
    try:
        yield
        assert resumed.is_alive()
    finally:
        resumed.cancel()
        server.resume()


def clog():
    """Leaves a write pending on the connection, and the call that made it timed out."""
    with pytest.raises(lossd.Error, match="did not answer in time"):
        CLOGGING.call(CLOGGING.inputs)


def test_graphs_are_dropped_without_waiting_and_the_sum_survives(server):
    case, trainer = plain_grpo(), Trainer(0)
    with connect(server, timeout=2) as client:
        graphs = [case.call(case.leaves()) for _ in range(3)]
        with client.accumulate(trainer.weight):
            trainer.micro_batches(2)
            with stalled(server):
                clog()
                graphs.clear()
            trainer.micro_batches(1)
        trainer.micro_batches(1)
        trainer.check()
        wait_until(lambda: client.status()["steps"] == 0)
    assert server.log().count("connected") == 1


def test_a_client_with_a_sum_and_a_step_is_closed_without_waiting(server):
    case, trainer = plain_grpo(), Trainer(0)
    client = connect(server, timeout=2)
    graph = case.call(case.leaves())
    with client.accumulate(trainer.weight):
        trainer.micro_batches(2)
    with stalled(server):
        clog()
        del graph
        with pytest.raises(lossd.Error, match="when the client was closed"):
            client.close()
        gc.collect()  # The errors' tracebacks have the connection.
    wait_until(lambda: " left" in server.log())


def test_dropped_graphs_never_count_against_the_next_call():
    hidden, weight, ids = torch.ones(1, 2, requires_grad=True), torch.ones(3, 2), torch.tensor([0])
    with Server("--max-steps=8") as server, lossd.connect(server.address) as client:
        for _ in range(200):
            lossd.torch.logprobs(hidden, weight, ids)
        assert client.status()["forwards"] == 200
