"""Hidden states and a slice of the head of SmolLM2-135M-Instruct, on its own samples."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cases import DTYPES, Case, relative_error
from draws import Draw
from plans import PLANS, forced

RECORDED = load_file(Path(__file__).parents[1] / "data/smollm2.safetensors")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("plan", PLANS)
def test_a_real_model_matches_float64(plan, dtype, device, route):
    hidden, weight, ids, mask, advantages = (
        RECORDED[name] for name in ("hidden", "weight", "ids", "mask", "advantages")
    )
    scoring = Case(
        "logprobs", {}, {"hidden": hidden, "weight": weight, "ids": ids, "mask": mask}, ()
    )
    scoring = scoring.to(device, DTYPES[dtype])
    logp = scoring.expected().outputs[0]
    logp_error = (scoring.run().outputs[0] - logp).abs().max()

    noise = Draw(0).normal(2, *ids.shape, scale=0.1).to(device)
    inputs = {
        "_input": hidden,
        "lin_weight": weight,
        "selected_token_ids": ids,
        "attention_mask": mask,
        "advantages": advantages,
        "old_per_token_logps": logp.float() + noise[0],
        "ref_per_token_logps": logp.float() + noise[1],
    }
    case = Case("FusedLinearGRPOLoss", {}, inputs, ("_input", "lin_weight"), [torch.tensor(256.0)])
    case = case.to(device, DTYPES[dtype])
    with forced(case, plan, max_rows=70, max_columns=512):
        got = case.check()
    errors = [
        relative_error(got.gradients[name], want)
        for name, want in case.expected().gradients.items()
    ]
    print(f"{dtype} {plan}: logp {logp_error:.1e}, hidden {errors[0]:.1e}, weight {errors[1]:.1e}")
    assert logp_error < 5e-4
    assert max(errors) < 5e-3
