"""Tenants take turns on a sharded server, whatever the size of their weights."""

import threading

import torch

import lossd
import lossd.torch
from servers import Server, wait_until


def test_a_weight_and_its_gradient_do_not_wait_for_a_pass_before_each_piece():
    """On one connection, the 32 pieces to and from rank 1 go strictly one after another."""
    stop, passes = threading.Event(), []

    def keep_busy():
        while not stop.is_set():
            ids = torch.zeros(200, dtype=torch.int32)
            passes.append(lossd.torch.logprobs(torch.ones(200, 16), head, ids))

    hidden, weight = torch.randn(1, 1024), torch.randn(8192, 1024).div(32).requires_grad_()
    with (
        Server(device="cpu,cpu") as server,
        lossd.connect(server.address, transport="grpc", connections=1) as client,
    ):
        head = client.put_head("other", torch.ones(30_000, 16))
        others = [threading.Thread(target=keep_busy) for _ in range(2)]
        try:
            for thread in others:
                thread.start()
            before = wait_until(lambda: len(passes))
            lossd.torch.logprobs(hidden, weight, torch.tensor([7])).logp.sum().backward()
            waited_for = len(passes) - before
        finally:
            stop.set()
            for thread in others:
                thread.join()
    assert waited_for < 24
    (want,) = torch.autograd.grad((hidden @ weight.T).log_softmax(-1)[0, 7], weight)
    torch.testing.assert_close(weight.grad, want)
