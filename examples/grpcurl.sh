#!/bin/sh
# Asks a server for one token's cross-entropy and the head's gradient: grpcurl.sh [ADDRESS]
# The server's reflection tells grpcurl the messages, so no .proto file is needed.
exec grpcurl -plaintext -d '{
  "as_values": true,
  "call": {
    "loss": {"linear_cross_entropy": {"label_smoothing": 0.1}},
    "inputs": {
      "_input":     {"shape": [1, 2], "values": [1, 0]},
      "lin_weight": {"shape": [3, 2], "values": [1, 0, 0, 1, 0, 0]},
      "target":     {"shape": [1], "values": [2], "dtype": "INT64"}
    },
    "gradients": {"lin_weight": {}}
  }
}' "${1:-127.0.0.1:50051}" lossd.v1.Lossd/Compute
