"""docs/protocol.md's way to generate stubs, and the example that uses nothing else of lossd."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/stream_step.py"
PAGE = (ROOT / "docs/protocol.md").read_text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One in which the page's commands have made `stubs`."""
    if not shutil.which("grpc_python_plugin"):
        pytest.skip("needs grpc_python_plugin")
    folder = tmp_path_factory.mktemp("client")
    (folder / "proto").symlink_to(ROOT / "proto")
    commands = re.search(r"```sh\n(mkdir stubs\n.*?)```", PAGE, re.DOTALL)[1]
    subprocess.run(["sh", "-ec", commands], cwd=folder, check=True)
    return folder


def test_the_example_trains_as_pytorch_does_without_lossd_installed(folder, shared_server):
    # -S leaves out the .pth files, through which this environment finds lossd.
    path = f"{folder / 'stubs'}:{Path(grpc.__file__).parents[1]}"
    command = [sys.executable, "-S", EXAMPLE, shared_server("cpu").address]
    output = subprocess.check_output(command, env={"PYTHONPATH": path}, text=True, timeout=120)

    random = np.random.default_rng(0)
    hidden = torch.tensor(random.standard_normal((64, 256), np.float32)).requires_grad_()
    weight = torch.tensor(random.standard_normal((8192, 256), np.float32) / 16).requires_grad_()
    target, want = torch.tensor(random.integers(8192, size=64)), []
    for _ in range(3):
        loss = torch.nn.functional.cross_entropy(hidden @ weight.T, target)
        want.append(loss.item())
        gradients = torch.autograd.grad(loss, (hidden, weight))
        hidden, weight = hidden - gradients[0], weight - gradients[1]
    assert list(map(float, re.findall(r"loss (\S+)", output))) == pytest.approx(want, rel=1e-5)


def test_the_stubs_can_be_imported_beside_an_installed_lossd(folder, shared_server):
    program = re.search(r"```python\n(import lossd\n.*?)```", PAGE, re.DOTALL)[1]
    program += """
import sys, grpc
stub = service_pb2_grpc.LossdStub(grpc.insecure_channel(sys.argv[1]))
assert stub.GetStatus(service_pb2.StatusRequest()).version == lossd.__version__
"""
    command = [sys.executable, "-c", program, shared_server("cpu").address]
    subprocess.run(command, cwd=folder, check=True, timeout=120)
