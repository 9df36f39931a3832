"""Trainers under DeepSpeed's ZeRO-3 on two Gloo ranks, held to the same ones without lossd.

deepspeed_ranks.py has what the ranks run.
"""

import functools
import sys
from pathlib import Path

import pytest

from rank_pool import RankPool

FOLDER = Path(sys.prefix) / "deepspeed"

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"needs DeepSpeed in {FOLDER}")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with RankPool("deepspeed_ranks", 2, "cpu", tmp_path_factory.mktemp("deepspeed")) as pool:
        yield functools.partial(pool.run, 2)


@pytest.mark.parametrize("head", ["plain", "tied", "biased", "frozen", "lora"])
def test_a_patched_model_has_its_own_loss_and_gradients(head, ranks):
    ranks("patched", head)


@pytest.mark.parametrize(
    ("kind", "tied"), [("SFT", True), ("DPO", False), ("GRPO", False), ("Distillation", False)]
)
def test_an_attached_trainer_has_its_own_log_and_gradients(kind, tied, ranks, tmp_path):
    ranks("attached", kind, tied, tmp_path)


def test_what_reads_the_head_outside_its_pass_is_refused(ranks, tmp_path):
    ranks("refusals", tmp_path)
