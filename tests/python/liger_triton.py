"""Holds lossd to those of Liger-Kernel's losses that are Triton kernels. test_liger.py runs this.

It is a program because Triton's interpreter, which runs them on the CPU, must be chosen before
Triton is imported. The kernel of the fused KL does not run under it.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
from liger_kernel.ops.fused_linear_score_centering import ISCorrection
from triton.runtime import interpreter

from draws import Sizes, draw
from test_liger import assert_agree, losses_of_liger


def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 calls int() on an array of one element, which today's NumPy refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def as_liger_takes_it(case):
    """Without -inf in logits, and without padding or repeats among a sampler's ids."""
    if "teacher_logits" in case.inputs:
        return case.changed(teacher_logits=case.inputs["teacher_logits"].clamp(min=-50))
    if "sampler_topk_ids" not in case.inputs:
        return case
    logits = case.inputs["_input"] @ case.inputs["lin_weight"].T + case.inputs.get("bias", 0)
    logits = logits / case.options["temperature"] + 0.3 * torch.randn(logits.shape)
    top = logits.log_softmax(-1).topk(6)
    return case.changed(sampler_topk_ids=top.indices, sampler_topk_logps=top.values)


interpreter._patch_lang_tensor = patch_tensor
torch.manual_seed(0)
for name, seeds in (
    ("FusedCETVDLoss", 2),
    ("FusedLinearScoreCenteringLoss", 10),
):
    for seed in range(seeds):
        case = as_liger_takes_it(draw(name, seed, Sizes(2, 3, 16, 61)))
        if case.options.get("correction") is not None:  # lossd takes Liger-Kernel's class too.
            case = case.changed(correction=ISCorrection(*case.options["correction"]))
        theirs = losses_of_liger()[name](**case.options)
        assert_agree(case.run(), case.run(lambda inputs, theirs=theirs: theirs(**inputs)))
