"""A client that knows the contract only through reflection, as grpcurl does."""

import queue
import re

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory

reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")

INPUTS = {
    "_input": {"shape": [2, 2], "values": [1, 0, 0, 1]},
    "lin_weight": {"shape": [3, 2], "values": [0] * 6},
    "target": {"dtype": "INT64", "shape": [2], "values": [2, -100]},
}
CALL = {"loss": {"linear_cross_entropy": {}}, "inputs": INPUTS, "gradients": {"lin_weight": {}}}


class Wire:
    def __init__(self, address, *options, token=None):
        self.metadata = [("authorization", f"Bearer {token}")] if token else []
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])
        pool = descriptor_pool.DescriptorPool(
            reflection.ProtoReflectionDescriptorDatabase(self.channel)
        )
        self.methods = pool.FindServiceByName("lossd.v1.Lossd").methods_by_name
        self.releases = queue.SimpleQueue()
        self.lease_stream = self.call("Lease", iter(self.releases.get, None))
        self.lease = next(self.lease_stream).lease

    def call(self, name, request, extra=b"", timeout=None):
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
        return stub(request, metadata=self.metadata, timeout=timeout)

    def stream(self, name, begin, *more):
        return list(self.call(name, iter([{"begin": {"lease": self.lease} | begin}, *more])))

    def open(self, name, first):
        """A stream that stays open: a queue for messages, or None to close, and the replies."""
        more = queue.SimpleQueue()
        more.put(first)
        return more, self.call(name, iter(more.get, None))

    def holds(self):
        status = self.call("GetStatus", {})
        return status.steps, status.kept_bytes, len(status.heads)

    def close(self):
        self.releases.put(None)
        self.channel.close()


def with_input(name, tensor):
    return CALL | {"inputs": INPUTS | {name: tensor}}


def fails(code, message, reason=None):
    def check(error):
        sent = dict(error.trailing_metadata()).get("lossd-reason")
        return error.code() == getattr(grpc.StatusCode, code) and reason in (None, sent)

    return pytest.raises(grpc.RpcError, match=re.escape(message), check=check)
