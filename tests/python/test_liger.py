"""Liger-Kernel's chunked classes beside ours, on the CPU."""

import dataclasses
import inspect

import pytest
import torch

import lossd.torch
from cases import assert_close
from test_conformance import CASES

liger = pytest.importorskip("liger_kernel.chunked_loss")

# Where docs/losses.md says that we differ on purpose.
DIFFERENT = {
    "grpo-dapo-garbage": "NaN at masked positions",
    "grpo-luspo-sequence-kl": "luspo averages in the padding",
    "grpo-vespo-vllm_token": "vespo reads the padding",
    "distil_cosine-masked": "the cosine sums masked rows",
    "distil_jsd-reverse_kl-garbage": "NaN at masked positions",
    "simpo-no_nll-empty_row": "0/0 for an empty row",
    "orpo-no_nll-empty_row": "0/0 for an empty row",
    "dpo-sigmoid-no_reference-empty_chosen": "0/0 in nll_loss",
    "kto-kl_per_row": "kl meets every row",
}
# Where it says that Liger-Kernel raises.
RAISES = {"kto-average-chunked": "chunk_size above 1"}
CHUNKED = [
    name
    for name, (case, _, _) in CASES.items()
    if case.name
    in (
        "FusedLinearGRPOLoss",
        "FusedLinearDPOLoss",
        "FusedLinearCPOLoss",
        "FusedLinearSimPOLoss",
        "FusedLinearORPOLoss",
        "FusedLinearKTOLoss",
        "FusedLinearJSDLoss",
        "FusedLinearCosineSimilarityLoss",
    )
]
pytestmark = pytest.mark.filterwarnings("ignore:.*(padded with zeros|num_items_in_batch. unread)")


def run_liger(case):
    kind = getattr(liger, f"Liger{case.name}")
    return case.run(lambda inputs: kind(**case.options | {"compiled": False})(**inputs))


def assert_agree(ours, theirs):
    for index, (a, b) in enumerate(zip(ours.outputs, theirs.outputs, strict=True)):
        assert_close(a, b.view(a.shape), what=f"output {index}")
    for name, gradient in theirs.gradients.items():
        assert_close(ours.gradients[name], gradient, 1e-4, 0, name)


@pytest.mark.parametrize("name", [name for name in CHUNKED if name not in DIFFERENT | RAISES])
def test_we_agree(name):
    case = dataclasses.replace(CASES[name][0], upstream=[torch.tensor(0.5)])
    assert_agree(case.run(), run_liger(case))


@pytest.mark.parametrize("name", DIFFERENT)
def test_we_differ_where_the_manual_says_so(name):
    case = CASES[name][0]
    ours, theirs = case.check(), run_liger(case)
    with pytest.raises(AssertionError, match="is off by"):
        assert_agree(ours, theirs)


@pytest.mark.parametrize("name", RAISES)
def test_we_are_right_where_liger_raises(name):
    case = CASES[name][0]
    case.check()
    with pytest.raises(RuntimeError, match="size of tensor") as raised:
        run_liger(case)
    assert not isinstance(raised.value, lossd.Error)


@pytest.mark.parametrize("name", sorted({CASES[name][0].name for name in CHUNKED}))
def test_arguments_and_defaults_are_the_same(name):
    def described(function):
        return [
            (each.name, each.default) for each in inspect.signature(function).parameters.values()
        ]

    ours, theirs = getattr(lossd.torch, name), getattr(liger, f"Liger{name}")
    assert described(ours.__init__) == described(theirs.__init__)
    assert described(ours.forward) == described(theirs.forward)
