"""lossd.megatron and lossd.verl on Megatron-Core's GPTModel, with two tensor-parallel Gloo ranks.

megatron_ranks.py has what the ranks run.
"""

import functools
import math
import os
import sys
from pathlib import Path

import pytest

from rank_pool import RankPool

# The newest that verl 0.9 can import. `make test-install` runs the other tests on a later one too.
RELEASE = os.environ.get("MEGATRON_RELEASE", "0.19.2")
FOLDER = Path(sys.prefix) / f"megatron-{RELEASE}"

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"needs Megatron-Core in {FOLDER}")
each_layout = pytest.mark.parametrize(
    ("tied", "settings"),
    [(tied, {"sequence_parallel": split}) for tied in (False, True) for split in (False, True)],
    ids=["plain", "sequence parallel", "tied", "tied and sequence parallel"],
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with RankPool("megatron_ranks", 2, "cpu", tmp_path_factory.mktemp("megatron")) as pool:
        yield functools.partial(pool.run, 2)


@each_layout
def test_the_loss_and_all_gradients_are_the_models_own(tied, settings, ranks):
    ranks("own_loss", tied, settings)


def test_the_multiplier_of_mup_is_applied(ranks):
    ranks("own_loss", False, {"use_mup": True, "mup_base_hidden_size": 8})


def test_masked_tokens_are_not_computed(ranks):
    ranks("masked")


@pytest.mark.parametrize("tied", [False, True])
def test_megatrons_ddp_gets_the_gradients_and_the_layers_hooks_run(tied, ranks):
    ranks("main_gradients", tied)


def test_what_cannot_be_reproduced_is_refused(ranks):
    ranks("refusals")


@each_layout
def test_verls_fused_forward_matches_full_logits(tied, settings, ranks):
    ranks("through_verl", tied, settings)


def test_the_example_learns(ranks):
    first, second = ranks("example")
    assert first == second
    assert first[0] == pytest.approx(math.log(1024), rel=0.02)
    assert first[-1] < first[0] - 2
