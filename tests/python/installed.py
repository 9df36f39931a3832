"""Run by a new environment's Python: starts its server, and holds a GRPO step to PyTorch's."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import lossd
from lossd.torch import FusedLinearGRPOLoss

assert Path(lossd.__file__).is_relative_to(sys.prefix), lossd.__file__

torch.manual_seed(0)
hidden = torch.randn(4, 9, 32, requires_grad=True)
weight = torch.randn(1003, 32, requires_grad=True)
ids, mask, advantages = torch.randint(1003, (4, 9)), torch.rand(4, 9) < 0.8, torch.randn(4)

logp = (hidden.double() @ weight.double().T).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
old, ref = (logp.detach().float() + torch.randn(4, 9) / 4 for _ in range(2))
ratio, gap, gain = (logp - old).exp(), ref - logp, advantages[:, None]
terms = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain) + 0.04 * (gap.exp() - gap - 1)
want = terms[mask].mean()
want_gradients = torch.autograd.grad(want, (hidden, weight))


def check():
    loss, _ = FusedLinearGRPOLoss()(hidden, weight, ids, mask, advantages, None, ref, old)
    assert abs(loss - want) < 1e-5
    for got, exact in zip(torch.autograd.grad(loss, (hidden, weight)), want_gradients, strict=True):
        assert (got - exact).norm() < 1e-5 * exact.norm()


check()
command = [Path(sys.prefix, "bin/lossd"), "serve", "--device", "cpu", "--listen", "127.0.0.1:0"]
with subprocess.Popen(
    [*command, "--metrics-listen", "off"], stderr=subprocess.PIPE, text=True
) as server:
    try:
        listening = (re.search(r"listening on (\S+)", line) for line in server.stderr)
        with lossd.connect(next(filter(None, listening))[1]) as client:
            check()
            assert client.status()["tokens"] == mask.sum()
    finally:
        server.terminate()
assert server.returncode == 0
