"""Liger-Kernel's classes and functions beside ours, on the CPU."""

import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lossd.torch
from cases import assert_close
from draws import draw
from lossd.torch import chunked_functional, functional
from test_conformance import CASES

# Earlier releases lack this module, and differ from lossd in more places.
pytest.importorskip("liger_kernel.ops.fused_linear_score_centering")
liger = importlib.import_module("liger_kernel.chunked_loss")

# Where docs/losses.md says that we differ on purpose.
DIFFERENT = {
    "grpo-dapo-garbage": "NaN at masked positions",
    "grpo-luspo-sequence-kl": "luspo averages in the padding",
    "grpo-vespo-vllm_token": "vespo reads the padding",
    "distil_jsd-reverse_kl-garbage": "NaN at masked positions",
    "simpo-no_nll-empty_row": "0/0 for an empty row",
    "orpo-no_nll-empty_row": "0/0 for an empty row",
    "dpo-sigmoid-no_reference-empty_chosen": "0/0 in nll_loss",
    "kto-kl_per_row": "kl meets every row",
}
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


@pytest.mark.parametrize("name", [name for name in CHUNKED if name not in DIFFERENT])
def test_we_agree(name):
    case = dataclasses.replace(CASES[name][0], upstream=[torch.tensor(0.5)])
    assert_agree(case.run(), run_liger(case))


@pytest.mark.parametrize("name", DIFFERENT)
def test_we_differ_where_the_manual_says_so(name):
    case = CASES[name][0]
    ours, theirs = case.check(), run_liger(case)
    with pytest.raises(AssertionError, match="is off by"):
        assert_agree(ours, theirs)


def described(function):
    """Each parameter's name and default, but for an autograd function's `ctx`."""
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.default) for each in parameters if each.name != "ctx"]


def assert_begins_alike(ours, theirs):
    """We take every call that Liger-Kernel takes. Our own arguments come last, and are optional."""
    ours, theirs = described(ours), described(theirs)
    for (name, default), (their_name, their_default) in zip(ours, theirs, strict=False):
        assert name == their_name
        assert their_default in (default, inspect.Parameter.empty), name
    assert len(ours) >= len(theirs)
    assert all(default is not inspect.Parameter.empty for _, default in ours[len(theirs) :])


def losses_of_liger():
    """Its classes for the losses of a language model, by our names."""
    triton = importlib.import_module("liger_kernel.transformers")
    return {
        name.removeprefix("Liger"): kind
        for module in (liger, triton)
        for name, kind in vars(module).items()
        if name.startswith("Liger") and name.endswith(("Loss", "JSD"))
    }


@pytest.mark.parametrize("name", losses_of_liger())
def test_a_class_has_the_same_arguments_and_defaults(name):
    ours, theirs = getattr(lossd.torch, name), losses_of_liger()[name]
    if name != "KLDIVLoss":  # which passes all but `eps` on to torch.nn.KLDivLoss
        assert_begins_alike(ours.__init__, theirs.__init__)
    assert_begins_alike(ours.forward, theirs.forward)


# Each function's class, and the class's inputs that it calls by other names.
WEIGHT = {"lin_weight": "weight"}
FUNCTIONS = {
    "cross_entropy": ("CrossEntropyLoss", {"_input": "input"}),
    "fused_linear_cross_entropy": ("FusedLinearCrossEntropyLoss", WEIGHT | {"_input": "input"}),
    "fused_linear_jsd": ("FusedLinearJSD", {}),
    "fused_linear_kl_div": ("FusedLinearKLDivLoss", {}),
    "fused_linear_score_centering": ("FusedLinearScoreCenteringLoss", WEIGHT),
    "jsd": ("JSD", {"log_q": "input", "log_p": "target"}),
    "kl_div": ("KLDIVLoss", {"y_pred": "input", "y_true": "target"}),
    "tvd": ("TVDLoss", {"p": "input", "q": "target"}),
}
CHUNKED_FUNCTIONS = {
    f"fused_linear_{name.lower().removesuffix('similarity')}": f"FusedLinear{name}Loss"
    for name in ("GRPO", "DPO", "CPO", "SimPO", "ORPO", "KTO", "JSD", "CosineSimilarity")
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_the_same_arguments_and_matches_float64(name):
    theirs = importlib.import_module("liger_kernel.transformers.functional")
    ours, (kind, names) = getattr(functional, name), FUNCTIONS[name]
    assert_begins_alike(ours, getattr(theirs, f"liger_{name}"))
    for case in (draw(kind, seed) for seed in range(3)):

        def call(inputs, case=case):
            return ours(**{names.get(key, key): x for key, x in inputs.items()}, **case.options)

        case.check(case.run(call))


@pytest.mark.parametrize("name", CHUNKED_FUNCTIONS)
def test_a_chunked_function_agrees_when_it_is_called_by_position(name):
    ours = getattr(chunked_functional, name)
    theirs = getattr(importlib.import_module(f"{liger.__name__}.functional"), f"liger_{name}")
    assert_begins_alike(ours, theirs.__self__.forward)
    parameters = described(theirs.__self__.forward)
    case = next(
        CASES[each][0]
        for each in reversed(CHUNKED)
        if CASES[each][0].name == CHUNKED_FUNCTIONS[name] and each not in DIFFERENT
    )

    def arguments(inputs):
        given = {"student_bias": None, "teacher_bias": None}
        given["use_ref_model"] = any(key.startswith("ref_") for key in inputs)
        given |= {WEIGHT.get(key, key): value for key, value in (case.options | inputs).items()}
        return [(given | {"compiled": False}).get(key, default) for key, default in parameters]

    assert_agree(*(case.run(lambda x, f=f: f(*arguments(x))) for f in (ours, theirs)))


def test_a_function_warns_that_reduce_and_size_average_are_unread():
    case = draw("KLDIVLoss").changed(reduction="sum")
    case = dataclasses.replace(case, upstream=None)
    with pytest.warns(lossd.LossdWarning, match="size_average, reduce: unread"):
        run = case.run(lambda x: functional.kl_div(*x.values(), reduce=False, **case.options))
    case.check(run)


@pytest.mark.parametrize("loss_dtype", [None, torch.float32])
def test_loss_dtype_and_in_place_change_nothing(loss_dtype):
    case = draw("CrossEntropyLoss").to("cpu", torch.bfloat16)
    case.check(case.changed(loss_dtype=loss_dtype, in_place=True).run())
    with pytest.raises(lossd.InvalidArgumentError, match=r"loss_dtype: got torch\.float16"):
        case.changed(loss_dtype=torch.float16).run()


def test_we_agree_with_its_triton_kernels():
    subprocess.run([sys.executable, Path(__file__).with_name("liger_triton.py")], check=True)
