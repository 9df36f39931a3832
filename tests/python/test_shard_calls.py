"""`Call.shard`: clients with only the .proto stream their shards, and the server joins them."""

import base64
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from cases import Run
from draws import plain_grpo
from lossd.torch import preference
from raw import CALL, Wire, fails
from servers import Server, devices
from shards import GRPO, drawn, seeded, split

GROUPS = map("step-{}".format, itertools.count())
DTYPES = {torch.float32: "FLOAT32", torch.int64: "INT64", torch.int32: "INT32", torch.bool: "BOOL"}
METRICS = {"grpo": ("kl", "clip_ratio"), "orpo": preference._ORPO, "kto": preference._KTO}


def kind_of(case):
    return case.name.removeprefix("FusedLinear").removesuffix("Loss").lower()


def encoded(tensor):
    return base64.b64encode(tensor.contiguous().numpy().tobytes()).decode()


def call_of(case, **shard):
    options = {n: v.upper() if isinstance(v, str) else v for n, v in case.options.items()}
    inputs = {n: torch.as_tensor(v) for n, v in case.inputs.items() if v is not None}
    return {
        "loss": {kind_of(case): options},
        "inputs": {
            name: {"dtype": DTYPES[x.dtype], "shape": list(x.shape), "data": encoded(x)}
            for name, x in inputs.items()
        },
        "gradients": {name: {} for name in case.trained},
        "shard": shard,
    }


def calls_of(whole, **shard):
    size, group = len(whole.layouts), next(GROUPS)
    return [
        call_of(whole.shard(rank), group=group, rank=rank, size=size, **shard)
        for rank in range(size)
    ]


def decoded(tensors, replies=()):
    data = {name: bytearray(tensor.data) for name, tensor in tensors.items()}
    for reply in replies:
        if reply.HasField("chunk"):
            data[reply.chunk.tensor] += reply.chunk.data
    return {
        name: torch.tensor(memoryview(data[name]).cast("f").tolist()).view(list(tensor.shape))
        for name, tensor in tensors.items()
    }


def run_of(case, outputs, gradients):
    names = ("loss", *METRICS.get(kind_of(case), preference._PAIRED))
    return Run([outputs[name] for name in names if name in outputs], gradients)


def forward(wire, call):
    """Streams the hidden states."""
    hidden = dict(call["inputs"]["_input"])
    data = hidden.pop("data")
    call = call | {"inputs": call["inputs"] | {"_input": hidden | {"streamed": True}}}
    chunks = [{"chunk": {"tensor": "_input", "data": data}}] if data else []
    return wire.stream("Forward", {"call": call}, *chunks)


def step(wire, case, call):
    first, *rest = forward(wire, call)
    upstream = {"loss": {"values": [float((case.upstream or [1])[0])]}}
    back, *more = wire.stream("Backward", {"step": first.result.step, "upstream": upstream})
    return run_of(case, decoded(first.result.outputs, rest), decoded(back.result.gradients, more))


def compute(wire, case, call):
    upstream = {"loss": {"values": [float((case.upstream or [1])[0])]}}
    reply = wire.call("Compute", {"call": call, "upstream": upstream})
    return run_of(case, decoded(reply.outputs), decoded(reply.gradients))


def together(function, wires, case, calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(function, w, case, call) for w, call in zip(wires, calls, strict=False)]


def check(whole, wires, function=step, calls=None):
    futures = together(function, wires, whole, calls or calls_of(whole))
    whole.check(whole.joined([future.result() for future in futures]))


@contextlib.contextmanager
def connected(address):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Wire(address))) for _ in range(3)]


@pytest.fixture(scope="module")
def wires(shared_server):
    with connected(shared_server("cpu").address) as three:
        yield three


def gspo():
    return split(plain_grpo(importance_sampling_level="sequence"), "padded", "flat", "packed")


@pytest.mark.parametrize(("name", "seed"), seeded(grpo=4, each=1))
def test_streamed_shards_give_the_whole(name, seed, device, shared_server):
    with connected(shared_server(device).address) as wires:
        check(drawn(name, 3 + seed, "flat", ("empty packed", "packed")[seed % 2], "padded"), wires)


def test_compute_takes_shards_too(wires):
    check(gspo(), wires, compute)


def test_a_server_that_shards_its_heads_takes_packed_shards(device):
    with Server(device=devices(device, 2)) as server, connected(server.address) as wires:
        for name, seed in [(GRPO, 1), ("FusedLinearDPOLoss", 0), ("FusedLinearORPOLoss", 2)]:
            check(drawn(name, seed, "flat", "empty padded", "packed"), wires)
            whole = drawn(name, seed, "packed")
            (call,) = calls_of(whole)
            del call["shard"]
            check(whole, wires, calls=[call])
        assert wires[0].call("GetStatus", {}).collectives


def test_the_metrics_count_the_whole_step_once(wires):
    whole = gspo()
    check(whole, wires, calls=[call | {"run": "shards"} for call in calls_of(whole)])
    (run,) = (run for run in wires[0].call("GetStatus", {}).runs if run.name == "shards")
    assert (run.steps, run.tokens) == (1, whole.inputs["attention_mask"].sum())
    assert run.latest.loss == pytest.approx(whole.expected().outputs[0].item(), rel=1e-4)


def all_fail(wires, calls, code, message):
    for future in together(step, wires, gspo(), calls):
        with fails(code, message):
            future.result()


def test_a_missing_shard_fails_the_others_and_itself_when_it_comes(wires):
    first, late, last = calls_of(gspo(), timeout_seconds=2)
    steps = wires[0].call("GetStatus", {}).steps
    last["shard"]["timeout_seconds"] = late["shard"]["timeout_seconds"] = 600
    all_fail(wires, [first, last], "DEADLINE_EXCEEDED", "shard: got nothing from rank 1")
    all_fail(wires, [late], "DEADLINE_EXCEEDED", "before rank 0 timed out")
    assert wires[0].call("GetStatus", {}).steps <= steps


def test_a_call_that_reaches_its_deadline_fails_the_others(wires):
    first, second, _ = calls_of(gspo(), timeout_seconds=600)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(forward, wires[0], first)
        with pytest.raises(grpc.RpcError) as caught:
            wires[1].call("Compute", {"call": second}, timeout=2)
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        with fails("DEADLINE_EXCEEDED", "got nothing from rank 2 of 3 before rank 1 ended"):
            waiting.result()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("shard.size", 4, "shard.size: got "),
        ("loss.grpo.beta", 0.5, "beta: got another value on rank 2"),
        ("inputs.advantages", {"shape": [4], "values": [1, 2, 3, 4]}, "advantages: got other"),
        ("inputs.advantages", {"shape": [3], "values": [1, 2, 3]}, "advantages.shape: got [3]"),
        ("shard.timeout_seconds", 0, "shard.timeout_seconds: got 0"),
        ("scores_only", True, "scores_only: got true"),
    ],
)
def test_a_contradictory_or_bad_shard_fails_all(path, value, message, wires):
    calls = calls_of(gspo(), timeout_seconds=600)
    *parents, field = path.split(".")
    place = calls[2]
    for parent in parents:
        place = place[parent]
    place[field] = value
    all_fail(wires, calls, "INVALID_ARGUMENT", message)


@pytest.mark.parametrize(("rank", "message"), [(1, "got 1 twice"), (3, "got 3, want a number in")])
def test_a_wrong_rank_fails_all(rank, message, wires):
    first, second, third = calls_of(gspo(), timeout_seconds=600)
    third["shard"]["rank"] = rank
    all_fail(wires, [first, second, third], "INVALID_ARGUMENT", f"shard.rank: {message}")


def put(wire, weight):
    return wire.stream("PutHead", {"weight": weight})[-1].head.id


def test_shards_with_different_cached_heads_fail(wires):
    whole = gspo()
    calls = calls_of(whole)
    for rank, call in enumerate(calls):
        weight = whole.inputs["lin_weight"] * (2 if rank == 1 else 1)
        head = put(wires[rank], call["inputs"]["lin_weight"] | {"data": encoded(weight)})
        call["inputs"]["lin_weight"] = {"head": head}
    all_fail(wires, calls, "INVALID_ARGUMENT", "lin_weight: got the head")


def test_a_shard_whose_head_was_not_found_can_be_sent_again(wires):
    whole = gspo()
    calls = calls_of(whole)
    with fails("NOT_FOUND", "lin_weight.head"):
        forward(wires[1], calls[1] | {"inputs": calls[1]["inputs"] | {"lin_weight": {"head": "0"}}})
    check(whole, wires, calls=calls)


@pytest.mark.parametrize(
    ("shard", "code", "message"),
    [
        ({"rank": 0, "size": 1}, "INVALID_ARGUMENT", "shard.group: got 0 bytes"),
        ({"group": "a", "rank": 0}, "INVALID_ARGUMENT", "shard.size: got 0"),
        ({"group": "b", "size": 1}, "INVALID_ARGUMENT", "shard.rank: got nothing"),
        ({"group": "c", "rank": 0, "size": 257}, "RESOURCE_EXHAUSTED", "--max-queue"),
        ({"group": "d", "rank": 0, "size": 1}, "INVALID_ARGUMENT", "loss: got one without seq"),
    ],
)
def test_a_shard_that_cannot_work_is_refused(shard, code, message, wires):
    with fails(code, message):
        wires[0].call("Compute", {"call": CALL | {"shard": shard}})
