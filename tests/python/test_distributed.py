"""Two gloo ranks with different data, under DDP and FSDP2, held to one process on full logits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from servers import wait_until

# How lossd is reached, and where the head is. verl comes last, as it changes the model's class.
CASES = [
    *("class-ddp", "class-root"),
    *("hf-ddp", "hf-root", "hf-alone", "hf-with_norm"),
    *("trl-ddp", "trl-root", "trl-alone", "trl-with_norm"),
    *("verl-ddp", "verl-root", "verl-alone", "verl-with_norm"),
]


@pytest.fixture(scope="module")
def results(shared_server, tmp_path_factory):
    """Rank 0 computes in process and rank 1 on a server. One start serves all cases."""
    folder = tmp_path_factory.mktemp("ranks")
    common = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("ranks.py"), str(rank), folder, *CASES],
            env=common | {"LOSSD_ADDRESS": address},
        )
        for rank, address in enumerate(["", shared_server("cpu").address])
    ]
    try:
        wait_until(lambda: any(codes := [rank.poll() for rank in ranks]) or codes == [0, 0], 500)
        assert [rank.poll() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_one_process_even_if_a_rank_has_no_labels(case, results):
    for rank in results:
        for errors in rank[case]:
            assert all(error <= 1e-5 for error in errors.values()), errors
