"""A full --max-tenant-size: when a client waits for room, and when that cannot help."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lossd
import lossd.torch
from raw import Wire, with_input
from servers import Server, wait_until

HIDDEN = {"shape": [5000, 2], "values": [1] * 10_000}  # 39 KiB
TARGET = {"dtype": "INT32", "shape": [5000], "values": [0] * 5000}  # 20 KiB
LARGE = with_input("_input", HIDDEN)
LARGE["inputs"]["target"] = TARGET


def insist(request):
    """Repeats a request as a client does. Gives its last refusal, or None."""
    for _ in range(150):
        try:
            return request() and None
        except Exception as error:
            if "overloaded" not in error.details():
                return error.details()
        time.sleep(0.2)
    return "still overloaded"


def test_waiting_ends_soon_wherever_the_waiting_clients_hold_the_room(tmp_path):
    """Each case is a tenant of its own, so that they can all wait at the same time."""

    def holding(token):
        wire = stack.enter_context(contextlib.closing(Wire(server.address, token=token)))
        wire.step = wire.stream("Forward", {"call": LARGE})[0].result.step
        return wire

    def put(wire, rows, **named):
        weight = {"shape": [rows, 2], "values": [rows] * 2 * rows}
        more, replies = wire.open(
            "PutHead", {"begin": {"lease": wire.lease, "weight": weight} | named}
        )
        stack.callback(more.put, None)
        return next(replies) and next(replies) and pins.append(replies)

    def two_weights():
        wire = stack.enter_context(contextlib.closing(Wire(server.address, token="weights")))
        put(wire, 12_000)
        return lambda: put(wire, 12_001)

    (tmp_path / "tokens").write_text("pair\ncached\nnamed\nweights\nidle")
    flags = ("--max-tenant-size=150K", "--token-file", tmp_path / "tokens")
    with Server(*flags) as server, ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as stack:
        pins = []
        first, second, cached, named, idle, patient = map(
            holding, ("pair", "pair", "cached", "named", "idle", "idle")
        )
        stuck = [
            lambda: first.stream("Forward", {"call": LARGE}),
            lambda: second.stream("Forward", {"call": LARGE}),
            lambda: put(cached, 13_000),
            lambda: put(named, 13_000, name="head"),
            two_weights(),
        ]
        waiting = pool.submit(insist, lambda: patient.stream("Forward", {"call": LARGE}))
        for refusal in pool.map(insist, stuck):
            assert refusal.startswith("--max-tenant-size: ")
            assert "waiting cannot free those" in refusal
        # The room is held by a client that does not wait, so its Backward may come at any time.
        time.sleep(0.5)
        assert not waiting.done()
        idle.stream("Backward", {"step": idle.step})
        assert waiting.result() is None


def test_another_threads_backward_makes_room_and_a_refusal_keeps_the_steps():
    hidden, weight = torch.ones(256, 64, requires_grad=True), torch.ones(8, 64)

    def forward():
        return lossd.torch.logprobs(hidden, weight, torch.zeros(256, dtype=torch.int32)).logp.sum()

    with (
        Server("--max-tenant-size=150K") as server,
        lossd.connect(server.address, transport="grpc") as client,
    ):
        kept = [forward(), forward()]
        with ThreadPoolExecutor(1) as pool:
            third = pool.submit(forward)
            wait_until(lambda: "overloaded" in server.log())
            kept.pop().backward()
            kept.append(third.result())
        with pytest.raises(lossd.Error, match="your 2 open steps, and waiting cannot"):
            forward()
        assert client.status()["steps"] == 2
