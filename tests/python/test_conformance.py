"""The cases in tests/conformance, whose README gives the layout and the tolerances."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from cases import DTYPES, Case, assert_close
from plans import PLANS, applies, forced

FILES = sorted((Path(__file__).parents[1] / "conformance").glob("*.safetensors"))


def load(path):
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def part(prefix):
        return {
            key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)
        }

    options = json.loads(metadata["params"])
    if "ce_weight" in options:
        options["ce_weight"] = torch.tensor(options["ce_weight"])
    names = ["loss", *map(str, range(len(json.loads(metadata["outputs"]))))]
    upstream = [tensors["upstream"]] if "upstream" in tensors else None
    inputs = part("in.") | json.loads(metadata["kwargs"])
    case = Case(metadata["loss"], options, inputs, tuple(part("grad.")), upstream)
    return case, [part("out.")[name] for name in names], part("grad.")


CASES = {path.stem: load(path) for path in FILES}
RUNS = [
    (name, plan) for name, (case, _, _) in CASES.items() for plan in PLANS if applies(case, plan)
]
# Two cases warn, as they should.
pytestmark = pytest.mark.filterwarnings("ignore:.*(padded with zeros|num_items_in_batch. unread)")


def compare(run, outputs, gradients, dtype):
    assert len(run.outputs) == len(outputs)
    for index, (got, want) in enumerate(zip(run.outputs, outputs, strict=True)):
        assert_close(got, want, what=f"output {index}")
    for name, want in gradients.items():
        assert_close(run.gradients[name], want, 1.5e-2 if dtype == "bf16" else 1e-4, 0, name)


def test_no_case_is_missing():
    assert len(CASES) == 75


@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees(name):
    case, outputs, gradients = CASES[name]
    compare(case.expected(), outputs, gradients, "fp32")


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(("name", "plan"), RUNS)
def test_each_plan_in_chunks(name, plan, dtype, device, route):
    case, outputs, gradients = CASES[name]
    with forced(case, plan):
        run = case.to(device, DTYPES[dtype]).run()
    compare(run, outputs, gradients, dtype)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_default_settings(name, dtype, device, route):
    case, outputs, gradients = CASES[name]
    compare(case.to(device, DTYPES[dtype]).run(), outputs, gradients, dtype)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_transport(dtype, device, transport, forced_client):
    for case, outputs, gradients in CASES.values():
        compare(case.to(device, DTYPES[dtype]).run(), outputs, gradients, dtype)
    assert forced_client.transport == transport


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CASES
        if name.startswith("ce-") and "use_token_scaling" not in CASES[name][0].options
    ],
)
def test_cross_entropy_on_given_logits(name, device, route):
    case, outputs, gradients = CASES[name]
    options = {key.removeprefix("ce_"): value for key, value in case.options.items()}
    case = Case("CrossEntropyLoss", options, case.inputs, case.trained, case.upstream).to(
        device, torch.float32
    )

    def through_logits(inputs):
        live = inputs["target"] != options.get("ignore_index", -100)
        hidden = torch.where(live[:, None], inputs["_input"], 0)
        logits = torch.nn.functional.linear(hidden, inputs["lin_weight"], inputs.get("bias"))
        return case.call(
            {"_input": torch.where(live[:, None], logits, torch.nan), "target": inputs["target"]}
        )

    compare(case.run(through_logits), outputs, gradients, "fp32")
