"""The wire contract, from a client that knows it only through reflection, as grpcurl does."""

import base64
import math
import mmap
import os
import socket
import struct
import time

import pytest

from raw import CALL, INPUTS, Wire, fails, with_input
from servers import Server, wait_until

health = pytest.importorskip("grpc_health.v1.health_pb2")
health_grpc = pytest.importorskip("grpc_health.v1.health_pb2_grpc")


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


def test_health(wire):
    for service in ("", "lossd.v1.Lossd"):
        reply = health_grpc.HealthStub(wire.channel).Check(
            health.HealthCheckRequest(service=service)
        )
        assert reply.status == health.HealthCheckResponse.SERVING


def test_a_unary_call_reports_what_sampling_traded(wire):
    call = CALL | {"sampling": {}, "execution": {"plan": "SAMPLED"}}
    report = wire.call("Compute", {"call": call}).report.sampling
    assert report.entries_per_row == 3
    assert report.HasField("relative_error")


def test_a_unary_call_reports_what_fp8_traded(wire):
    report = wire.call("Compute", {"call": CALL | {"fp8": {}, "execution": {"plan": "FP8"}}}).report
    assert report.fp8.entries_per_row == 3
    assert report.fp8.HasField("relative_error")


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

    forward, _ = wire.stream(
        "Forward", {"call": with_input("lin_weight", {"head": stored.head.id})}
    )
    backward = {"step": forward.result.step, "upstream": {"loss": {"values": [3]}}}
    reply, _ = wire.stream("Backward", backward)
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
        ([{"chunk": {"tensor": "_input", "data": "AAAA", "offset": 2**64 - 1}}], "chunk.offset"),
        ([{"chunk": {"tensor": "_input", "data": "AAAA", "offset": 1}}] * 2, "twice"),
        ([{"chunk": {"tensor": "_input", "data": "A" * 20, "offset": 1}}], "got 0 bytes"),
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
    forward, _ = wire.stream("Forward", {"call": CALL})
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


STREAMED = with_input("_input", {"shape": [2, 2], "streamed": True})


def test_lanes_take_chunks_in_any_order(wire):
    begin = {"lease": wire.lease, "call": STREAMED, "route": {"send_by_lanes": True}}
    replies = wire.call("Forward", iter([{"begin": begin}]))
    lane = {"transfer": next(replies).transfer}
    for offset, row in ((8, (0, 1)), (0, (1, 0))):
        data = base64.b64encode(struct.pack("2f", *row)).decode()
        assert not wire.stream(
            "Lane", lane, {"chunk": {"tensor": "_input", "data": data, "offset": offset}}
        )
    result, last = replies
    assert struct.unpack("f", result.result.outputs["loss"].data) == pytest.approx([math.log(3)])
    assert last.stages.compute_seconds > 0
    assert not wire.stream("Lane", lane)


def test_a_bad_chunk_in_a_lane_fails_its_call(wire):
    begin = {"lease": wire.lease, "call": STREAMED, "route": {"send_by_lanes": True}}
    replies = wire.call("Forward", iter([{"begin": begin}]))
    wire.stream("Lane", {"transfer": next(replies).transfer}, {"chunk": {"tensor": "other"}})
    with fails("INVALID_ARGUMENT", "chunk.tensor: got 'other'"):
        next(replies)


def test_a_stalled_upload_does_not_hold_up_others(wire):
    begin = {"lease": wire.lease, "call": STREAMED, "route": {"send_by_lanes": True}}
    stalled = wire.call("Forward", iter([{"begin": begin}]))
    next(stalled)
    time.sleep(0.1)
    assert wire.call("Compute", {"call": CALL}).outputs["loss"].data
    stalled.cancel()


def share(wire, size=4096):
    """A function that ends the region, its number, and its memory."""
    more, replies = wire.open("Share", {"lease": wire.lease, "kind": "SHM", "bytes": size})
    reply = next(replies)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(reply.handle)
        stranger.sendall(b"x" * 16)
        assert not socket.recv_fds(stranger, 1, 1)[1]
    with socket.socket(socket.AF_UNIX) as handover:
        handover.connect(reply.handle)
        handover.sendall(reply.proof)
        (file,) = socket.recv_fds(handover, 1, 1)[1]
    with pytest.raises(PermissionError):
        os.ftruncate(file, 0)
    memory = mmap.mmap(file, size)
    os.close(file)
    assert memory[:16] == reply.proof
    return lambda: (more.put(None), list(replies)), reply.region, memory


def by_reference(region, offset, size=16):
    return {
        "chunk": {"tensor": "_input", "shared": {"region": region, "offset": offset, "bytes": size}}
    }


def test_shared_memory_is_read_and_written_where_it_is_said(wire):
    end, region, memory = share(wire)
    memory[:] = b"\xff" * 4096
    memory[4080:] = struct.pack("4f", 1, 0, 0, 1)
    forward, _ = wire.stream("Forward", {"call": STREAMED}, by_reference(region, 4080))
    backward = {"step": forward.result.step, "upstream": {"loss": {"values": [3]}}}
    _, chunk, _ = wire.stream("Backward", backward | {"route": {"result_region": region}})
    assert (chunk.chunk.shared.offset, chunk.chunk.shared.bytes) == (0, 24)
    assert struct.unpack("6f", memory[:24]) == pytest.approx([1, 0, 1, 0, -2, 0])
    assert memory[24:4080] == b"\xff" * 4056
    end()


@pytest.mark.parametrize(
    ("offset", "size"), [(2**64 - 8, 16), (4081, 16), (0, 2**64 - 1), (4097, 0)]
)
def test_a_reference_outside_its_region_is_refused(offset, size, wire):
    end, region, _ = share(wire)
    with fails("INVALID_ARGUMENT", "within the region's 4096"):
        wire.stream("Forward", {"call": STREAMED}, by_reference(region, offset, size))
    end()


def test_a_region_belongs_to_its_lease_and_ends_with_its_stream(wire, server):
    other = Wire(server.address)
    for _ in range(100):
        end, region, _ = share(wire)
        with fails("NOT_FOUND", f"region: got {region}"):
            other.stream("Forward", {"call": STREAMED}, by_reference(region, 0))
        more, replies = wire.open("Forward", {"begin": {"lease": wire.lease, "call": STREAMED}})
        end()
        more.put(by_reference(region, 0))
        with fails("NOT_FOUND", f"region: got {region}"):
            next(replies)
        more.put(None)
    assert wire.call("GetStatus", {}).shared_bytes == 0
    other.close()


@pytest.mark.parametrize("bad", [3, -5, 2**32 + 1])
def test_a_bad_target_in_shared_memory_is_refused(bad, wire):
    end, region, memory = share(wire)
    memory[:16] = struct.pack("2q", 0, bad)
    call = with_input("target", {"dtype": "INT64", "shape": [2], "streamed": True})
    chunk = {"tensor": "target", "shared": {"region": region, "bytes": 16}}
    with fails("INVALID_ARGUMENT", f"target[1]: got {bad}"):
        wire.stream("Forward", {"call": call}, {"chunk": chunk})
    end()


def test_a_region_that_is_released_while_a_call_writes_to_it(wire):
    for _ in range(5):
        end, region, memory = share(wire)
        forward, _ = wire.stream("Forward", {"call": CALL})
        begin = {"lease": wire.lease, "step": forward.result.step}
        route = {"result_region": region, "send_by_lanes": True}
        late = {"upstream": {"loss": {"streamed": True}}, "route": route}
        replies = wire.call("Backward", iter([{"begin": begin | late}]))
        lane = {"transfer": next(replies).transfer}
        end()
        three = base64.b64encode(struct.pack("f", 3)).decode()
        wire.stream("Lane", lane, {"chunk": {"tensor": "loss", "data": three}})
        list(replies)
        assert struct.unpack("6f", memory[:24]) == pytest.approx([1, 0, 1, 0, -2, 0])


def test_ids_from_before_a_restart_are_refused():
    with Server() as first:
        before = Wire(first.address)
        _, region, _ = share(before)
        step = before.stream("Forward", {"call": CALL})[0].result.step
    with Server() as second:
        after = Wire(second.address)
        share(after)
        assert after.stream("Forward", {"call": CALL})[0].result.step == step
        old = {"lease": before.lease}
        with fails("NOT_FOUND", "lease: got"):
            after.stream("Forward", old | {"call": STREAMED}, by_reference(region, 0))
        with fails("NOT_FOUND", "lease: got"):
            after.stream("Backward", old | {"step": step})
    before.close()
    after.close()


def test_a_backward_that_is_sent_again_is_counted_once(wire):
    def backward(terms, **more):
        forward, _ = wire.stream("Forward", {"call": CALL})
        order = {"accumulator": 7, "input": "lin_weight", "terms": terms, **more}
        begin = {"step": forward.result.step, "upstream": {"loss": {"values": [3]}}}
        return wire.stream("Backward", begin | {"accumulation": order})[0].result.gradients

    assert not backward(0)
    with fails("FAILED_PRECONDITION", "terms: got 0, but the sum has 1"):
        backward(0)
    total = backward(1, collect="FLOAT32")["lin_weight"].data
    assert struct.unpack("6f", total) == pytest.approx([2, 0, 2, 0, -4, 0])
    with fails("NOT_FOUND", "accumulator: got 7", "ACCUMULATOR_NOT_FOUND"):
        backward(2, collect="FLOAT32")
    assert wire.call("GetStatus", {}).accumulators == 0


def test_a_new_version_appears_only_when_it_is_complete(wire):
    wire.stream("PutHead", {"name": "h", "weight": INPUTS["lin_weight"]})
    begin = {"lease": wire.lease, "name": "h", "weight": {"shape": [3, 2], "streamed": True}}
    more, replies = wire.open("PutHead", {"begin": begin})
    next(replies)
    more.put({"chunk": {"tensor": "weight", "data": "A" * 16}})
    assert wire.call("Compute", {"call": with_input("lin_weight", {"named_head": "h"})}).outputs
    more.put(None)
    with fails("INVALID_ARGUMENT", "weight: got 12 bytes, want 24"):
        next(replies)
    assert [head.version for head in wire.call("ListHeads", {}).heads] == [1]
    wire.call("DropHead", {"name": "h"})


def test_a_named_head_is_only_a_weight(wire):
    wire.stream("PutHead", {"name": "h", "weight": INPUTS["_input"]})
    with fails("INVALID_ARGUMENT", "_input: got head 'h', want a tensor"):
        wire.call("Compute", {"call": with_input("_input", {"named_head": "h"})})
    wire.call("DropHead", {"name": "h"})
