"""Calls that are given up, inputs that are not finite, and the end of a server."""

import base64
import math
import re
import signal
import subprocess
from pathlib import Path

import grpc
import pytest
import torch

import lossd
from cases import Run, flatten
from draws import NAMES, Sizes, draw
from raw import CALL, Wire, fails, with_input
from servers import Server, wait_until

health = pytest.importorskip("grpc_health.v1.health_pb2")
health_grpc = pytest.importorskip("grpc_health.v1.health_pb2_grpc")

FAULTY = Path(__file__).resolve().parents[2] / "build/lossd_soak"
Health = health.HealthCheckResponse


def zeros(dtype, size, *shape):
    data = base64.b64encode(bytes(size * math.prod(shape))).decode()
    return {"dtype": dtype, "shape": shape, "data": data}


def watch_health(wire):
    replies = health_grpc.HealthStub(wire.channel).Watch(health.HealthCheckRequest(), timeout=60)
    return (reply.status for reply in replies)


def stalled_forward(wire):
    """Its replies, and a function that sends the rest of its input."""
    call = with_input("_input", {"shape": [2, 2], "streamed": True})
    begin = {"lease": wire.lease, "call": call, "route": {"send_by_lanes": True}}
    replies = wire.call("Forward", iter([{"begin": begin}]), timeout=60)
    lane = {"transfer": next(replies).transfer}
    chunk = {"tensor": "_input", "data": zeros("FLOAT32", 4, 4)["data"]}
    return replies, lambda: wire.stream("Lane", lane, {"chunk": chunk})


@pytest.mark.parametrize("how", ["deadline", "cancel"])
def test_work_stops_when_its_caller_gives_up(how, device):
    """It would take minutes, and the next call needs the same worker."""
    chunked = CALL | {"execution": {"max_rows": 1}}
    inputs = {
        "_input": zeros("FLOAT32", 4, 1_000_000, 1),
        "lin_weight": zeros("FLOAT32", 4, 1_000_000, 1),
        "target": zeros("INT8", 1, 1_000_000),
    }
    with Server(device=device) as server:
        wire = Wire(server.address)
        begin = {"lease": wire.lease, "call": chunked | {"inputs": inputs, "gradients": {}}}
        long = wire.call(
            "Forward", iter([{"begin": begin}]), timeout=3 if how == "deadline" else None
        )

        def is_computing():
            try:
                return not wire.call("Compute", {"call": chunked}, timeout=1)
            except grpc.RpcError:
                return True

        if how == "cancel":
            wait_until(is_computing)
            long.cancel()
        else:
            with fails("DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED"):
                next(long)
        assert wire.call("Compute", {"call": chunked}, timeout=60).outputs
        wire.close()


@pytest.mark.parametrize("name", NAMES)
def test_a_non_finite_input_is_counted_and_poisons_nothing_else(name, device, shared_server):
    case = draw(name, 2, Sizes(4, 9, 24, 131)).to(device, torch.float32)
    case = case.changed(**{key: None for key in case.options if key.endswith("softcap")})
    with lossd.connect(shared_server(device).address, run="non-finite") as client:

        def counted():
            return {run["name"]: run for run in client.status()["runs"]}["non-finite"]["non_finite"]

        for bad in (math.nan, math.inf):
            inputs = case.leaves()
            waiting = flatten(case.call(inputs))
            before = counted()
            spoilt = case.changed(**{case.trained[0]: case.inputs[case.trained[0]] * bad})
            assert not spoilt.run().outputs[0].isfinite().all()
            case.scalar(waiting).backward()
            case.check(Run(waiting, {name: inputs[name].grad for name in case.trained}))
            case.check()
            assert counted() == before + 1


def test_sigterm_turns_health_off_before_the_last_call_ends():
    with Server() as server:
        wire = Wire(server.address)
        states = watch_health(wire)
        assert next(states) == Health.SERVING
        replies, finish = stalled_forward(wire)
        server.process.send_signal(signal.SIGTERM)
        assert next(states) == Health.NOT_SERVING
        finish()
        assert next(replies).result.outputs
        wire.close()  # The drain would wait for the step.
        assert server.process.wait(60) == 0


@pytest.mark.skipif(not FAULTY.exists(), reason="needs `make build`")
def test_a_fatal_device_error_fails_calls_turns_health_off_and_exits(device):
    flags = f"0 serve --device={device} --listen=127.0.0.1:0 --metrics-listen=off".split()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([FAULTY, *flags], text=True, **pipes) as server:
        lines = (re.search(r"listening on (\S+)", line) for line in server.stderr)
        wire = Wire(next(filter(None, lines))[1])
        states = watch_health(wire)
        assert next(states) == Health.SERVING
        step = wire.stream("Forward", {"call": CALL})[0].result.step
        waiting, _ = stalled_forward(wire)
        print("break", file=server.stdin, flush=True)
        assert server.stdout.readline() == "done 0\n"

        with fails("DATA_LOSS", "injected"):
            wire.stream("Backward", {"step": step, "upstream": {"loss": {"values": [1]}}})
        assert next(states) == Health.NOT_SERVING
        with pytest.raises(grpc.RpcError):
            next(waiting)
        assert server.wait(60) == 1
        assert "the device has failed" in server.stderr.read()
        wire.close()
