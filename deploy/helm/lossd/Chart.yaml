apiVersion: v2
name: lossd
description: Fused, exact LLM training losses as a gRPC service
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"  # for gRPC probes and the pod-index label
