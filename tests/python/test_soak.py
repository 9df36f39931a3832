"""A short run of the soak that `make soak` runs in full."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(
    not (ROOT / "build/lossd_soak").exists(), reason="needs `make build`"
)


def soak(*more):
    flags = [*more, "--requests=4000", "--kills=4", "--restarts=2", "--stalls=2", "--seed=1"]
    command = [sys.executable, ROOT / "tests/soak/soak.py", *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    assert report["problems"] == []
    assert report["requests"] >= 4000
    assert report["faults"] >= 100
    return report


def test_faults_give_no_wrong_result_no_hang_and_no_leak(device):
    soak(f"--device={device}")


def test_the_same_holds_for_every_rank_of_a_sharded_server():
    assert "rank-2 resident MiB" in soak("--ranks=3")["at the end"]
