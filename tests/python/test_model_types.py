"""Heads loaded by the real program, held to the logits of Transformers' own models.

A sample always runs. With LOSSD_TEST_SWEEP=FOLDER so does every language model that Transformers
has; the folder keeps their checkpoints for the next run.
"""

import json
import os
import re
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lossd
import lossd.torch
from cases import assert_close
from servers import run_lossd

pytest.importorskip("transformers")
import tiny_checkpoints

VARIANTS = tiny_checkpoints.VARIANTS
SWEEP = os.environ.get("LOSSD_TEST_SWEEP")
VERIFIED_TYPES = Path(__file__).parents[2] / "server/store/checkpoint/model_types.cc"

# One for each way of storing or transforming a head that test_checkpoints.py leaves out.
SAMPLE = {
    "bart": "BartForConditionalGeneration",
    "bert": "BertForMaskedLM",
    "cohere2_vision": "Cohere2VisionForConditionalGeneration",
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "dory": "DoryForCausalLM",
    "inkling_text": "InklingForCausalLM",
    "mamba": "MambaForCausalLM",
    "minicpm3": "MiniCPM3ForCausalLM",
    "rwkv": "RwkvForCausalLM",
    "t5": "T5ForConditionalGeneration",
    "t5gemma": "T5GemmaForConditionalGeneration",
}
# What the refusal must name.
REFUSED = {
    "chameleon": "masks the logits of its image tokens",
    "dory": "lm_head.logit_scale",
    "mobilebert": "joins two tensors",
    "perceiver": "no head",
}
# These have a setting that is null in released checkpoints, and that Transformers reads nowhere or
# only in some of the classes that load them.
REFUSED_IF_CHANGED = {
    "gemma3": "final_logit_softcapping",
    "mpt": "logit_scale",
    "shieldgemma2": "final_logit_softcapping",
}


def check(model_type, variant, folder, client, address):
    """Fails unless the head is right or, if expected, refused. Returns whether it was loaded."""
    result = run_lossd("heads", "put", f"swept={folder}", "--address", address)
    refused = REFUSED | (REFUSED_IF_CHANGED if variant == "changed" else {})
    if model_type in refused:
        assert result.returncode == 1
        assert refused[model_type] in result.stderr
        return False
    assert result.returncode == 0, result.stderr
    reference = load_file(folder / "reference")
    hidden, logits = reference["hidden"], reference["logits"]
    head = client.head("swept")
    assert tuple(head.shape) == (logits.shape[1], hidden.shape[1])

    # Every token's log-probability and the log-sum-exp: together, every logit.
    ids = torch.arange(logits.shape[1]).expand(logits.shape)
    rows = hidden[:, None].expand(*ids.shape, -1)
    got = lossd.torch.logprobs(rows, head, ids, outputs=["logp", "lse"])
    assert_close(got.logp + got.lse, logits, what="logits")
    assert "is not verified" not in result.stderr, "right, but missing from model_types.cc"
    assert ("further layers" in result.stderr) == reference["transformed"].item(), result.stderr
    return True


@pytest.fixture
def server(shared_server):
    address = shared_server("cpu").address
    with lossd.connect(address) as client:
        yield client, address


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_head_is_right_or_refused(model_type, variant, server, tmp_path):
    tiny_checkpoints.save(model_type, SAMPLE[model_type], variant, tmp_path)
    check(model_type, variant, tmp_path, *server)


@pytest.mark.skipif(not SWEEP, reason="takes minutes; set LOSSD_TEST_SWEEP to a folder")
@pytest.mark.timeout(3600)
def test_every_language_model_is_right_or_refused(server):
    outcomes = {"right": [], "refused": [], "not buildable": [], "wrong": []}
    right_types = set()
    for (model_type, class_name), variant in product(tiny_checkpoints.MODELS, VARIANTS):
        folder = Path(SWEEP, f"{model_type}-{class_name}-{variant}")
        try:
            if not (folder / "reference").exists():
                tiny_checkpoints.save(model_type, class_name, variant, folder)
            loaded = check(model_type, variant, folder, *server)
        except tiny_checkpoints.NotBuildableError:
            outcomes["not buildable"].append(folder.name)
        except AssertionError as error:
            outcomes["wrong"].append(f"{folder.name}: {str(error).splitlines()[0]}")
        else:
            outcomes["right" if loaded else "refused"].append(folder.name)
            if loaded:  # under the name in its file, which for a text part is not `model_type`
                right_types.add(json.loads((folder / "config.json").read_text())["model_type"])
    for outcome, names in outcomes.items():
        print(f"{outcome}: {len(names)}", *(names if outcome != "right" else []), sep="\n  ")
    assert not outcomes["wrong"]
    assert right_types == set(re.findall(r'"([\w.-]+)"[,}]', VERIFIED_TYPES.read_text()))
