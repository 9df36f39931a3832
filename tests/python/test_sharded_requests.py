"""Requests to a sharded server that lossd's own client never sends."""

import pytest
import torch

import lossd
import lossd.torch
from draws import plain_grpo
from raw import CALL, INPUTS, Wire, fails, with_input
from servers import Server

SQUARE = {"shape": [2, 2], "values": [1, 2, 3, 4]}


@pytest.fixture(scope="module")
def server():
    with Server("--rank-timeout-seconds=3", device="cpu,cpu") as running:
        yield running


@pytest.fixture
def wire(server):
    """Whatever a test does, the group carries on."""
    used = Wire(server.address)
    yield used
    used.close()
    with lossd.connect(server.address):
        plain_grpo().check()


def test_a_weight_may_be_inline(wire):
    reply = wire.call("Compute", {"call": CALL, "as_values": True})
    assert list(reply.gradients["lin_weight"].values) == pytest.approx(
        [1 / 3, 0, 1 / 3, 0, -2 / 3, 0]
    )


@pytest.mark.parametrize("name", ["_input", "target", "bias"])
def test_a_stored_head_stands_only_for_a_weight(name, wire):
    head = wire.stream("PutHead", {"weight": SQUARE})[-1].head.id
    with fails("INVALID_ARGUMENT", f"{name}: got a stored head, which is sharded"):
        wire.call("Compute", {"call": with_input(name, {"head": head})})


@pytest.mark.parametrize("order", [("_input", "lin_weight"), ("lin_weight", "_input")])
def test_a_sum_does_not_mix_a_head_s_gradient_with_another(order, wire):
    target = {"dtype": "INT64", "shape": [2], "values": [1, 0]}
    call = CALL | {
        "inputs": INPUTS | {"lin_weight": SQUARE, "target": target},
        "gradients": {name: {} for name in order},
    }

    def add(terms):
        step = wire.stream("Forward", {"call": call})[0].result.step
        accumulation = {"accumulator": 1, "input": order[terms], "terms": terms}
        upstream = {"loss": {"values": [1]}}
        wire.stream("Backward", {"step": step, "upstream": upstream, "accumulation": accumulation})

    add(0)
    with fails("INVALID_ARGUMENT", "got another kind of input"):
        add(1)


def test_all_ranks_leave_a_cancelled_sweep(server, wire):
    """Its two million tiles would take the others far longer than the leader waits for them."""
    hidden, weight = torch.ones(80, 2), torch.ones(200_001, 2, requires_grad=True)
    with (
        lossd.connect(server.address, timeout=4),
        lossd.torch.execution(plan="recompute", max_rows=4, max_columns=1),
    ):
        logp = lossd.torch.logprobs(hidden, weight, torch.zeros(80, dtype=torch.int64)).logp
        with pytest.raises(lossd.Error, match="did not answer in time"):
            logp.sum().backward()
