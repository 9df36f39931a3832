"""Trains a head for three steps through a server, with gRPC's generated stubs and NumPy alone.

    python stream_step.py [ADDRESS]

docs/protocol.md says how to generate the stubs, and explains the calls.
"""

import contextlib
import queue
import sys
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
from lossd.v1 import service_pb2, service_pb2_grpc, tensor_pb2
from numpy.typing import NDArray

Array = NDArray[Any]

TOKENS, HIDDEN, VOCAB = 64, 256, 8192  # The weight has 8 MiB, twice gRPC's default message limit.
CHUNK_BYTES = 1 << 20
DTYPES: dict[int, np.dtype[Any]] = {
    tensor_pb2.FLOAT32: np.dtype("<f4"),
    tensor_pb2.INT64: np.dtype("<i8"),
}


def described(array: Array, **where: Any) -> dict[str, Any]:
    """A Tensor message. `where` says where its elements are."""
    (dtype,) = (dtype for dtype, numpys in DTYPES.items() if numpys == array.dtype)
    return {"dtype": dtype, "shape": array.shape, **where}


def requests(message: Any, begin: dict[str, Any], **streamed: Array) -> Iterator[Any]:
    """What a client sends in one call: `begin`, then the chunks of the tensors it announces."""
    yield message(begin=begin)
    for name, array in streamed.items():
        data = array.tobytes()
        for offset in range(0, len(data), CHUNK_BYTES):
            piece = data[offset : offset + CHUNK_BYTES]
            yield message(chunk={"tensor": name, "offset": offset, "data": piece})


def receive(responses: Iterator[Any], field: str) -> tuple[Any, dict[str, Array]]:
    """Reads a call to its end. Gives its result, and the tensors of that field of it."""
    result = next(responses).result
    tensors = getattr(result, field)
    # Small tensors are in the result itself, and the others follow in chunks.
    data = {
        name: bytearray(np.prod(tensor.shape, dtype=int) * DTYPES[tensor.dtype].itemsize)
        if tensor.streamed
        else bytearray(tensor.data)
        for name, tensor in tensors.items()
    }
    for response in responses:
        if response.HasField("chunk"):
            chunk = response.chunk
            data[chunk.tensor][chunk.offset : chunk.offset + len(chunk.data)] = chunk.data
    return result, {
        name: np.frombuffer(data[name], DTYPES[tensor.dtype]).reshape(tensor.shape)
        for name, tensor in tensors.items()
    }


@contextlib.contextmanager
def leased(stub: Any) -> Iterator[str]:
    """Gives a lease's id. The server frees all that it holds under that id when the block ends."""
    outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    responses = stub.Lease(iter(outbox.get, None))
    try:
        yield next(responses).lease
    finally:
        outbox.put(None)  # closes our side of the stream


def put_head(stub: Any, lease: str, weight: Array, replaces: str | None) -> str:
    """Caches a weight on the server, and gives its id."""
    begin = {"lease": lease, "weight": described(weight, streamed=True), "replaces": replaces}
    # With no id in `begin` the server always wants the chunks, so they need not wait for its word.
    *_, last = stub.PutHead(requests(service_pb2.PutHeadRequest, begin, weight=weight))
    return str(last.head.id)


def step(
    stub: Any, lease: str, hidden: Array, head: str, target: Array
) -> tuple[float, dict[str, Array]]:
    """Gives the cross-entropy, and its gradients by the names of the inputs."""
    call = {
        "loss": {"linear_cross_entropy": {}},
        "inputs": {
            "_input": described(hidden, streamed=True),
            "lin_weight": {"head": head},
            "target": described(target, data=target.tobytes()),
        },
        "gradients": {"_input": {}, "lin_weight": {}},
    }
    forward = requests(service_pb2.ForwardRequest, {"lease": lease, "call": call}, _input=hidden)
    result, outputs = receive(stub.Forward(forward), "outputs")

    begin = {"lease": lease, "step": result.step, "upstream": {"loss": {"values": [1]}}}
    _, gradients = receive(stub.Backward(requests(service_pb2.BackwardRequest, begin)), "gradients")
    return float(outputs["loss"]), gradients


def main(address: str = "127.0.0.1:50051") -> None:
    random = np.random.default_rng(0)
    hidden = random.standard_normal((TOKENS, HIDDEN), np.float32)
    weight = random.standard_normal((VOCAB, HIDDEN), np.float32) / 16
    target = random.integers(VOCAB, size=TOKENS)

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = service_pb2_grpc.LossdStub(channel)
        with leased(stub) as lease:
            head = None
            for _ in range(3):
                head = put_head(stub, lease, weight, replaces=head)
                loss, gradients = step(stub, lease, hidden, head, target)
                print(f"loss {loss:.6f}")
                hidden -= gradients["_input"]
                weight -= gradients["lin_weight"]


if __name__ == "__main__":
    main(*sys.argv[1:])
