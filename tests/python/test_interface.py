"""Signatures, results, refusals and warnings of the Python classes."""

import dataclasses
import inspect
import math
import os
import re

import pytest
import torch
import torch.distributed as dist

import lossd
import lossd.torch
from cases import WITHOUT_HEAD, flatten
from draws import NAMES, Sizes, draw, plain_grpo, plain_logprobs
from shards import PREFERENCES

PAIRED = "lin_weight _input target bias"
DISTIL = (
    "weight_hard_loss weight_soft_loss beta ignore_index temperature compiled chunk_size "
    "return_soft_hard_loss",
    "student_input student_weight teacher_input teacher_weight true_labels student_bias "
    "teacher_bias",
)
# The constructor's arguments and the call's, in order. Programs rely on both.
SIGNATURES = {
    "FusedLinearGRPOLoss": (
        "beta compiled use_ref_model chunk_size epsilon_low epsilon_high loss_type "
        "max_completion_length importance_sampling_level sapo_temperature_pos sapo_temperature_neg "
        "temperature delta use_bias_correction_kl vespo_k_pos vespo_lambda_pos vespo_k_neg "
        "vespo_lambda_neg",
        "_input lin_weight selected_token_ids attention_mask advantages bias ref_per_token_logps "
        "old_per_token_logps ref_input ref_weight ref_bias vllm_is_ratio num_items_in_batch "
        "support_ids",
    ),
    "FusedLinearDPOLoss": (
        "ignore_index beta alpha compute_nll_loss compiled use_ref_model average_log_prob "
        "chunk_size loss_type label_smoothing discopop_tau",
        f"{PAIRED} ref_input ref_weight ref_bias",
    ),
    "FusedLinearCPOLoss": (
        "ignore_index beta alpha label_smoothing compute_nll_loss compiled average_log_prob "
        "chunk_size",
        PAIRED,
    ),
    "FusedLinearSimPOLoss": (
        "ignore_index beta alpha label_smoothing compute_nll_loss compiled gamma chunk_size",
        PAIRED,
    ),
    "FusedLinearORPOLoss": (
        "ignore_index beta compute_nll_loss compiled chunk_size",
        f"{PAIRED} nll_target",
    ),
    "FusedLinearKTOLoss": (
        "ignore_index beta compiled use_ref_model average_log_prob chunk_size",
        "_input lin_weight target bias preference_labels ref_input ref_weight ref_bias kl",
    ),
    "FusedLinearJSDLoss": DISTIL,
    "FusedLinearCosineSimilarityLoss": DISTIL,
    "FusedLinearJSD": (
        "jsd_beta ignore_index temperature accum_dtype",
        "student_input student_weight teacher_input teacher_weight shift_labels",
    ),
    "FusedLinearCrossEntropyLoss": (
        "ce_weight ignore_index lse_square_scale label_smoothing reduction softcap return_z_loss "
        "accum_dtype use_token_scaling return_token_accuracy return_predicted_tokens",
        PAIRED,
    ),
    "CrossEntropyLoss": (
        "weight ignore_index lse_square_scale label_smoothing reduction softcap return_z_loss "
        "return_token_accuracy return_predicted_tokens loss_dtype in_place",
        "_input target",
    ),
    "KLDIVLoss": ("eps size_average reduce reduction log_target", "y_pred y_true"),
    "JSD": ("beta ignore_index", "log_q log_p shift_labels"),
    "TVDLoss": ("reduction ignore_index", "p q shift_labels"),
    "FusedLinearKLDivLoss": (
        "reduction ignore_index temperature eps accum_dtype",
        "student_input student_weight target shift_labels",
    ),
    "FusedLinearTopKDistillationLoss": (
        "beta ignore_index temperature reduction eps",
        "student_input student_weight teacher_ids teacher_logp shift_labels student_bias "
        "teacher_rest_logp",
    ),
    "FusedLinearScoreCenteringLoss": (
        "score_center correction temperature eps chunk_size",
        "_input lin_weight selected_token_ids attention_mask advantages sampler_token_logps "
        "sampler_topk_ids sampler_topk_logps bias num_items_in_batch",
    ),
    "FusedCETVDLoss": ("ignore_index", "student_logits teacher_logits target"),
}
SIZES = Sizes(4, 9, 24, 131)


def plain(name, **changes):
    """Default options, and only those inputs that they need."""
    if name in ("FusedLinearGRPOLoss", "logprobs"):
        case = plain_logprobs() if name == "logprobs" else plain_grpo()
    else:
        case = draw(name, 0, SIZES)
        unread = () if "DPO" in name else ("ref_input", "ref_weight", "ref_bias")
        inputs = {key: value for key, value in case.inputs.items() if key not in unread}
        case = dataclasses.replace(case, options={}, inputs=inputs, upstream=None)
    arguments = SIGNATURES[name][1].split() if name in SIGNATURES else ()
    absent = {key: None for key in changes if key in arguments and key not in case.inputs}
    return dataclasses.replace(case, inputs=case.inputs | absent).changed(**changes)


@pytest.mark.parametrize("name", SIGNATURES)
def test_everything_can_be_passed_by_position(name):
    kind, case = getattr(lossd.torch, name), draw(name, 1)
    options, inputs = (names.split() for names in SIGNATURES[name])
    if name in (GRPO, *PREFERENCES):
        options, inputs = [*options, "sequence_group"], [*inputs, "cu_seqlens"]
    if name not in WITHOUT_HEAD:
        options.append("vocab_group")
    defaults = {key: each.default for key, each in inspect.signature(kind).parameters.items()}
    assert list(defaults) == options
    assert list(inspect.signature(kind.forward).parameters)[1:] == inputs
    module = kind(*(defaults | case.options).values())
    case.check(case.run(lambda given: module(*map(given.get, inputs))))


def outline(result):
    """The nesting of a result, with each tensor as its shape."""
    if isinstance(result, torch.Tensor):
        return (
            list(result.shape) if result.dtype == torch.float32 else (result.dtype, *result.shape)
        )
    if dataclasses.is_dataclass(result):
        return {key: outline(value) for key, value in vars(result).items() if value is not None}
    assert isinstance(result, tuple)
    return tuple(map(outline, result))


METRICS = ([2], [2], [], [], [], [2], [2])


@pytest.mark.parametrize(
    ("name", "options", "want"),
    [
        ("FusedLinearGRPOLoss", {}, ([], ([], []))),
        ("FusedLinearGRPOLoss", {"beta": 0}, ([], ([],))),
        ("FusedLinearDPOLoss", {}, ([], METRICS)),
        ("FusedLinearCPOLoss", {}, ([], METRICS)),
        ("FusedLinearSimPOLoss", {}, ([], METRICS)),
        ("FusedLinearORPOLoss", {}, ([], (*METRICS, [], []))),
        ("FusedLinearKTOLoss", {}, ([], ([],) * 6)),
        ("FusedLinearJSDLoss", {}, []),
        ("FusedLinearCosineSimilarityLoss", {"return_soft_hard_loss": True}, ([], [], [])),
        ("FusedLinearJSD", {}, []),
        ("FusedLinearCrossEntropyLoss", {"reduction": "none"}, [36]),
        ("FusedLinearCrossEntropyLoss", {"return_z_loss": True}, {"loss": [], "z_loss": []}),
        (
            "CrossEntropyLoss",
            {"return_predicted_tokens": True},
            {"loss": [], "predicted_tokens": (torch.int64, 36)},
        ),
        ("KLDIVLoss", {"reduce": False}, [36, 131]),
        ("JSD", {}, []),
        ("TVDLoss", {"reduction": "none"}, [36, 131]),
        ("logprobs", {}, {"logp": [4, 9]}),
        (
            "logprobs",
            {"outputs": ("is_top1", "lse")},
            {"lse": [4, 9], "is_top1": (torch.bool, 4, 9)},
        ),
        ("divergence", {}, ([4, 9], [4, 9])),
    ],
)
def test_what_is_returned(name, options, want, device, route):
    case = plain(name, **options).to(device, torch.bfloat16)
    result = case.call(case.leaves())
    assert outline(result) == want
    assert {tensor.device.type for tensor in flatten(result)} == {device}


@pytest.mark.parametrize(
    ("legacy", "reduction"),
    [
        ({"size_average": False}, "sum"),
        ({"reduce": False, "size_average": True}, "none"),
        ({"reduce": True}, "mean"),
    ],
)
def test_kl_s_legacy_arguments_override_the_reduction(legacy, reduction):
    assert lossd.torch.KLDIVLoss(reduction="batchmean", **legacy).reduction == reduction


GRPO, DPO, CE = "FusedLinearGRPOLoss", "FusedLinearDPOLoss", "FusedLinearCrossEntropyLoss"


def ids_with(value):
    ids = torch.zeros(4, 9, dtype=torch.int64)
    ids[2, 5] = value
    return ids


REFUSALS = [
    (GRPO, {"loss_type": "ppo"}, "loss_type: got 'ppo', want one of 'grpo', 'bnpo'"),
    (GRPO, {"importance_sampling_level": "batch"}, "importance_sampling_level: got 'batch'"),
    *(
        (
            GRPO,
            {"loss_type": kind, "importance_sampling_level": "sequence"},
            f"want 'token' with loss_type '{kind}'",
        )
        for kind in ("cispo", "sapo", "vespo")
    ),
    (GRPO, {"loss_type": "dr_grpo"}, "max_completion_length: got nothing"),
    (GRPO, {"loss_type": "dr_grpo", "max_completion_length": 0}, "max_completion_length: got 0"),
    (GRPO, {"delta": 0.0}, "delta: got 0, want a number above 0"),
    (GRPO, {"loss_type": "sapo", "sapo_temperature_pos": 0}, "sapo_temperature_pos: got 0"),
    (GRPO, {"loss_type": "sapo", "sapo_temperature_neg": -1}, "sapo_temperature_neg: got -1"),
    (GRPO, {"beta": math.nan}, "beta: got nan"),
    (GRPO, {"beta": "0.1"}, "beta: got '0.1', want a number"),
    (GRPO, {"ref_per_token_logps": None}, "ref_per_token_logps: got nothing"),
    (
        GRPO,
        {"ref_per_token_logps": None, "ref_input": torch.zeros(4, 9, 5)},
        "ref_weight: got nothing",
    ),
    (GRPO, {"attention_mask": None}, "attention_mask: got nothing"),
    (GRPO, {"attention_mask": torch.ones(4, 8)}, "attention_mask.shape: got [4, 8], want [4, 9]"),
    (GRPO, {"advantages": torch.ones(9)}, "advantages.shape: got [9], want [4] or"),
    (GRPO, {"advantages": [1.0] * 4}, "advantages: got list, want a tensor"),
    (GRPO, {"vllm_is_ratio": torch.ones(1, 9)}, "vllm_is_ratio.shape: got [1, 9]"),
    (GRPO, {"num_items_in_batch": torch.ones(2)}, "num_items_in_batch.shape: got [2]"),
    *(
        (
            GRPO,
            {"selected_token_ids": ids_with(bad)},
            f"selected_token_ids[2, 5]: got {bad}, want a token id in [0, 131)",
        )
        for bad in (131, -5, 2**32 + 1)
    ),
    (GRPO, {"selected_token_ids": torch.zeros(4, 9)}, "selected_token_ids.dtype: got float32"),
    (GRPO, {"_input": torch.zeros(36, 24)}, "_input.shape: got [36, 24], want 3 dimensions"),
    (GRPO, {"_input": torch.zeros(4, 9, 24).long()}, "_input.dtype: got int64"),
    (GRPO, {"_input": None}, "_input: got NoneType"),
    (GRPO, {"lin_weight": torch.zeros(131, 25)}, "lin_weight.shape: got [131, 25], want [131, 24]"),
    (GRPO, {"lin_weight": torch.zeros(0)}, "gather a ZeRO-3 placeholder"),
    (GRPO, {"lin_weight": torch.zeros(131 * 12)}, "lin_weight.shape: got [1572], want the whole"),
    (GRPO, {"lin_weight": torch.zeros(131, 24).to(torch.int8)}, "lin_weight.dtype: got int8"),
    (GRPO, {"lin_weight": torch.nn.Linear(24, 131)}, "Adapted for one with LoRA"),
    (GRPO, {"bias": torch.zeros(130)}, "bias.shape: got [130], want [131]"),
    (DPO, {"loss_type": "ipo"}, "loss_type: got 'ipo'"),
    (DPO, {"loss_type": "exo_pair"}, "label_smoothing: got 0, want a number in (0, 1)"),
    (DPO, {"loss_type": "robust", "label_smoothing": 0.5}, "label_smoothing: got 0.5"),
    (DPO, {"loss_type": "sppo_hard", "beta": 0}, "beta: got 0"),
    (DPO, {"loss_type": "discopop", "discopop_tau": 0}, "discopop_tau: got 0"),
    (DPO, {"ref_input": None}, "ref_input: got nothing"),
    (DPO, {"ref_input": torch.zeros(4, 8, 32)}, "ref_input.shape: got [4, 8, 32]"),
    (
        DPO,
        {"ref_weight": torch.zeros(140, 32), "ref_bias": None},
        "ref_weight.shape[0]: got 140, want 131",
    ),
    (DPO, {"target": ids_with(131)}, "target[2, 5]: got 131"),
    *(
        (
            f"FusedLinear{kind}Loss",
            {"_input": torch.zeros(3, 9, 24), "target": ids_with(0)[:3]},
            "_input.shape[0]: got 3, want an even number",
        )
        for kind in ("CPO", "SimPO", "ORPO")
    ),
    (
        DPO,
        {"use_ref_model": False, "_input": torch.zeros(3, 9, 24), "target": ids_with(0)[:3]},
        "want an even number",
    ),
    ("FusedLinearORPOLoss", {"nll_target": ids_with(-1).flip(0)}, "nll_target[1, 5]: got -1"),
    ("FusedLinearKTOLoss", {"preference_labels": None}, "preference_labels: got nothing"),
    ("FusedLinearKTOLoss", {"kl": torch.zeros(3)}, "kl.shape: got [3]"),
    ("FusedLinearJSDLoss", {"beta": 1.5}, "beta: got 1.5, want a number in [0, 1]"),
    (
        "FusedLinearJSDLoss",
        {"teacher_weight": torch.zeros(33, 32), "teacher_bias": None},
        "got 33, want at least 131",
    ),
    ("FusedLinearJSD", {"teacher_weight": torch.zeros(140, 32)}, "got 140, want 131"),
    ("FusedLinearJSD", {"jsd_beta": -0.1}, "jsd_beta: got -0.1"),
    ("divergence", {"teacher_softcap": -1.0}, "teacher_softcap: got -1"),
    *(
        (name, {"temperature": 0}, "temperature: got 0")
        for name in (
            GRPO,
            "logprobs",
            "divergence",
            "FusedLinearJSD",
            "FusedLinearJSDLoss",
            "FusedLinearCosineSimilarityLoss",
        )
    ),
    *((name, {"softcap": 0}, "softcap: got 0") for name in (CE, "CrossEntropyLoss", "logprobs")),
    *(
        (name, {"reduction": "avg"}, "reduction: got 'avg'")
        for name in (CE, "CrossEntropyLoss", "KLDIVLoss", "TVDLoss")
    ),
    (CE, {"label_smoothing": 1.1}, "label_smoothing: got 1.1"),
    (CE, {"ce_weight": torch.ones(5)}, "ce_weight.shape: got [5], want [131]"),
    ("CrossEntropyLoss", {"target": torch.full((36,), 131)}, "target[0]: got 131"),
    ("JSD", {"beta": 2}, "beta: got 2"),
    ("JSD", {"log_p": torch.zeros(36, 5)}, "log_p.shape: got [36, 5], want [36, 131]"),
    ("TVDLoss", {"shift_labels": torch.zeros(5).long()}, "shift_labels.shape: got [5]"),
    ("logprobs", {"outputs": ("logits",)}, "outputs: got 'logits', want one of 'logp'"),
    ("logprobs", {"outputs": ()}, "outputs: got none"),
    ("logprobs", {"hidden": torch.zeros(4, 9, 24).double()}, "hidden.dtype: got float64"),
    ("logprobs", {"weight": torch.zeros(131, 24, device="meta")}, "tensor on meta"),
]


@pytest.mark.parametrize(
    ("name", "changes", "message"), REFUSALS, ids=[row[2][:40] for row in REFUSALS]
)
def test_refusals(name, changes, message, device, route):
    case = plain(name, **changes)
    inputs = {
        key: value.to(device) if isinstance(value, torch.Tensor) and value.is_cpu else value
        for key, value in case.inputs.items()
    }
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        case.call(inputs)
    assert isinstance(raised.value, lossd.Error)
    plain(name).to(device, torch.float32).check()


def test_a_head_on_another_device_is_refused(gpu):
    case = plain_logprobs()
    with pytest.raises(ValueError, match="weight: got a tensor on cpu, want cuda:0"):
        case.changed(hidden=case.inputs["hidden"].to(gpu)).run()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (GRPO, {"max_completion_length": 9, "sapo_temperature_neg": 2.0, "vespo_k_pos": 1.0}),
        (GRPO, {"epsilon_low": 0.1, "delta": 2.0, "loss_type": "cispo"}),
        (GRPO, {"epsilon_high": 0.3, "loss_type": "vespo"}),
        (GRPO, {"ref_per_token_logps": torch.zeros(4, 9), "use_ref_model": False}),
        (DPO, {"label_smoothing": 0.1, "discopop_tau": 1.0}),
        (DPO, {"ref_weight": torch.zeros(3), "use_ref_model": False}),
        ("FusedLinearKTOLoss", {"ref_input": torch.zeros(3)}),
        ("FusedLinearORPOLoss", {"nll_target": ids_with(1), "compute_nll_loss": False}),
        ("KLDIVLoss", {"eps": 0.1, "log_target": True}),
        (GRPO, {"num_items_in_batch": 24, "loss_type": "bnpo"}),
        (GRPO, {"ref_weight": torch.zeros(3)}),
        (DPO, {"alpha": 0.5, "compute_nll_loss": False}),
        ("FusedLinearCPOLoss", {"alpha": 0.5, "compute_nll_loss": False}),
        ("FusedLinearSimPOLoss", {"alpha": 0.5, "compute_nll_loss": False}),
    ],
)
def test_what_is_set_but_unread_warns_once(name, changes, device, route):
    case = plain(name, **changes).to(device, torch.float32)
    module = getattr(lossd.torch, name)(**case.options)
    with pytest.warns(lossd.LossdWarning, match="unread") as caught:
        runs = [case.run(lambda inputs: module(**inputs)) for _ in range(2)]
    assert len(caught) == 1
    assert caught[0].filename == __file__
    chosen = ("loss_type", "use_ref_model", "compute_nll_loss", "log_target")
    assert all(key in str(caught[0].message) for key in changes if key not in chosen)
    case.check(runs[1])


def test_options_are_attributes_that_can_change():
    case = plain_grpo()
    module = lossd.torch.FusedLinearGRPOLoss(compiled=False, chunk_size=3)
    module.beta = 0.7
    case.changed(beta=0.7).check(case.run(lambda inputs: module(**inputs)))
    assert "beta=0.7" in repr(module)


def test_every_name_is_covered():
    assert set(NAMES) == {*SIGNATURES, "logprobs", "divergence"}


def test_the_workspace_setting(monkeypatch):
    case = plain_grpo()
    monkeypatch.setenv("LOSSD_WORKSPACE", "lots")
    with pytest.raises(ValueError, match="LOSSD_WORKSPACE: got 'lots', want a size"):
        case.run()
    monkeypatch.setenv("LOSSD_WORKSPACE", "100")
    with pytest.raises(lossd.Error, match="workspace: got 100B, want at least") as raised:
        case.run()
    assert raised.value.code == "resource_exhausted"


def _rank(rank, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    case = plain(GRPO, num_items_in_batch=None)
    case.inputs["attention_mask"][: 2 * rank] = 0  # 30 live tokens on rank 0 and 14 on rank 1
    case.changed(num_items_in_batch=22).check(case.run())
    case.changed(num_items_in_batch=50).check(case.changed(num_items_in_batch=100).run())
    case.changed(loss_type="bnpo").check()
    dist.destroy_process_group()


def test_dapo_divides_by_each_process_s_share_of_the_tokens(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path / "store",), nprocs=2)
