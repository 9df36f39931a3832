"""The wire contract, from a client that knows it only through reflection, as grpcurl does."""

import math
import queue
import re
import time

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory

from servers import Server, wait_until

health = pytest.importorskip("grpc_health.v1.health_pb2")
health_grpc = pytest.importorskip("grpc_health.v1.health_pb2_grpc")
reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")

INPUTS = {
    "_input": {"shape": [2, 2], "values": [1, 0, 0, 1]},
    "lin_weight": {"shape": [3, 2], "values": [0] * 6},
    "target": {"dtype": "INT64", "shape": [2], "values": [2, -100]},
}
CALL = {"loss": {"linear_cross_entropy": {}}, "inputs": INPUTS, "gradients": {"lin_weight": {}}}


class Wire:
    def __init__(self, address, *options):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])
        pool = descriptor_pool.DescriptorPool(
            reflection.ProtoReflectionDescriptorDatabase(self.channel)
        )
        self.methods = pool.FindServiceByName("lossd.v1.Lossd").methods_by_name
        self.releases = queue.SimpleQueue()
        self.lease_stream = self.call("Lease", iter(self.releases.get, None))
        self.lease = next(self.lease_stream).lease

    def call(self, name, request, extra=b""):
        method = self.methods[name]
        sent, received = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        kind = self.channel.unary_unary if isinstance(request, dict) else self.channel.stream_stream
        stub = kind(
            f"/lossd.v1.Lossd/{name}",
            lambda values: json_format.ParseDict(values, sent()).SerializeToString() + extra,
            received.FromString,
        )
        return stub(request)

    def stream(self, name, begin, *more):
        return list(self.call(name, iter([{"begin": {"lease": self.lease} | begin}, *more])))

    def holds(self):
        status = self.call("GetStatus", {})
        return status.steps, status.kept_bytes, len(status.heads)

    def close(self):
        self.releases.put(None)
        self.channel.close()


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


@pytest.fixture
def wire(server):
    """Whatever a test does, the server carries on and holds nothing afterwards."""
    used, observer = Wire(server.address), Wire(server.address)
    yield used
    used.close()
    wait_until(lambda: observer.holds() == (0, 0, 0))
    assert observer.call("Compute", {"call": CALL}).outputs["loss"].data
    observer.close()


def with_input(name, tensor):
    return CALL | {"inputs": INPUTS | {name: tensor}}


def fails(code, message):
    def check(error):
        return error.code() == getattr(grpc.StatusCode, code)

    return pytest.raises(grpc.RpcError, match=re.escape(message), check=check)


def test_health(wire):
    for service in ("", "lossd.v1.Lossd"):
        reply = health_grpc.HealthStub(wire.channel).Check(
            health.HealthCheckRequest(service=service)
        )
        assert reply.status == health.HealthCheckResponse.SERVING


def test_one_unary_call_gives_the_loss_and_gradients(wire):
    reply = wire.call("Compute", {"call": CALL, "as_values": True})
    assert list(reply.outputs["loss"].values) == pytest.approx([math.log(3)])
    assert list(reply.gradients["lin_weight"].values) == pytest.approx(
        [1 / 3, 0, 1 / 3, 0, -2 / 3, 0]
    )
    assert reply.report.rows == 1


def test_a_stored_head_chunks_and_backward(wire):
    weight = {"weight": {"shape": [3, 2], "streamed": True}}
    chunks = [{"chunk": {"tensor": "weight", "data": "A" * 16}}] * 2  # twelve zero bytes each
    asked, stored = wire.stream("PutHead", weight, *chunks)
    assert not asked.HasField("head")
    (known,) = wire.stream("PutHead", weight | {"id": stored.head.id})
    assert known == stored

    (forward,) = wire.stream(
        "Forward", {"call": with_input("lin_weight", {"head": stored.head.id})}
    )
    backward = {"step": forward.result.step, "upstream": {"loss": {"values": [3]}}}
    (reply,) = wire.stream("Backward", backward)
    values = memoryview(reply.result.gradients["lin_weight"].data).cast("f")
    assert list(values) == pytest.approx([1, 0, 1, 0, -2, 0])
    with fails("NOT_FOUND", "step: got 1"):
        wire.stream("Backward", backward)


def test_packed_rows(wire):
    packed = {"shape": [2, 2], "packed_rows": 1, "values": [1, 0]}
    call = with_input("_input", packed) | {"gradients": {"_input": {}}}
    gradient = wire.call("Compute", {"call": call, "as_values": True}).gradients["_input"]
    assert (gradient.packed_rows, list(gradient.shape), len(gradient.values)) == (1, [2, 2], 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({}, "loss: got nothing"),
        (CALL | {"inputs": {}}, "_input: got nothing"),
        (with_input("bais", {"values": [1]}), "inputs: got 'bais'"),
        (with_input("x" * 20_000, {"values": [1]}), "xxx..."),
        (with_input("_input", {"shape": [2, 2], "values": [1]}), "got 1 numbers, want 4"),
        (with_input("_input", {"shape": [2, 2], "data": "AAAA"}), "got 3 bytes, want 16"),
        (with_input("_input", {"shape": [2, -2]}), "_input.shape: got [2, -2]"),
        (with_input("_input", {"shape": [2**40, 0, 2**40]}), "at most 2^48"),
        (with_input("_input", {"shape": [1], "values": [1], "data": "AAAA"}), "several sources"),
        (with_input("_input", {"shape": [2, 2], "streamed": True}), "want inline data"),
        (with_input("_input", INPUTS["_input"] | {"packed_rows": 2}), "want the 1 live positions"),
        (with_input("_input", INPUTS["_input"] | {"packed_rows": 3}), "packed_rows: got 3"),
        (
            with_input("_input", INPUTS["_input"] | {"dtype": "FLOAT16"}),
            "lin_weight.dtype: got float32",
        ),
        (with_input("target", INPUTS["target"] | {"values": [1.5, 0]}), "target.values: got 1.5"),
        (
            with_input("target", INPUTS["target"] | {"values": [0, 2**32 + 1]}),
            "target[1]: got 4294967297",
        ),
        (with_input("target", INPUTS["target"] | {"packed_rows": 1}), "target.packed_rows"),
        (CALL | {"gradients": {"target": {}}}, "gradients: got 'target'"),
        (CALL | {"gradients": {"bias": {}}}, "gradients: got 'bias'"),
        (CALL | {"gradients": {"_input": {"dtype": "INT8"}}}, "got int8, want float32"),
        (CALL | {"execution": {"max_rows": -1}}, "max_rows: got -1"),
        (CALL | {"execution": {"kernels": "FUSED"}}, "needs a Hopper GPU"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused(call, message, wire):
    with fails("INVALID_ARGUMENT", message):
        wire.call("Compute", {"call": call})


def test_a_field_from_a_later_version_is_refused(wire):
    with fails("INVALID_ARGUMENT", "field number 15"):
        wire.call("Compute", {"call": CALL}, extra=bytes([15 << 3, 1]))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "_input: got 0 bytes, want 16"),
        ([{"chunk": {"tensor": "_input", "data": "A" * 24}}], "got at least 18 bytes, want 16"),
        ([{"chunk": {"tensor": "target", "data": "AAAA"}}], "chunk.tensor: got 'target'"),
        ([{"begin": {}}], "want a chunk"),
    ],
)
def test_bad_chunks_are_refused(more, message, wire):
    with fails("INVALID_ARGUMENT", message):
        wire.stream(
            "Forward", {"call": with_input("_input", {"shape": [2, 2], "streamed": True})}, *more
        )
    assert wire.holds() == (0, 0, 0)


def test_a_request_is_refused_by_its_declared_size(wire):
    with fails("RESOURCE_EXHAUSTED", "above this server's limit"):
        wire.stream("PutHead", {"weight": {"shape": [2**22, 2**22], "streamed": True}})


def test_what_the_server_does_not_hold_is_not_found(wire):
    with fails("NOT_FOUND", "lease: got 'old'"):
        wire.stream("Forward", {"lease": "old", "call": CALL})
    with fails("NOT_FOUND", "lin_weight.head: got 'abc'"):
        wire.stream("Forward", {"call": with_input("lin_weight", {"head": "abc"})})


def test_a_weight_that_is_not_what_its_id_says_is_not_stored(wire):
    with fails("INVALID_ARGUMENT", "did it change"):
        wire.stream("PutHead", {"weight": INPUTS["lin_weight"], "id": "0" * 32})
    assert wire.holds() == (0, 0, 0)


def test_a_bad_backward_ends_its_step(wire):
    (forward,) = wire.stream("Forward", {"call": CALL})
    assert wire.holds()[0] == 1
    upstream = {"loss": {"shape": [2], "values": [1, 1]}}
    with fails("INVALID_ARGUMENT", "shape: got [2], want []"):
        wire.stream("Backward", {"step": forward.result.step, "upstream": upstream})
    assert wire.holds() == (0, 0, 0)


def test_pings_do_not_end_a_long_call(server):
    eager = Wire(
        server.address, ("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)
    )

    def slowly():
        time.sleep(9)
        yield {"begin": {"lease": eager.lease, "call": CALL}}

    assert next(eager.call("Forward", slowly())).result.step == 1
    eager.close()
