"""Inputs on which fused losses have gone wrong before."""

import dataclasses
import math

import pytest
import torch

import lossd.torch
from cases import DTYPES, GRADIENT_ERROR, MATRICES, WITHOUT_HEAD, Case, assert_close, relative_error
from draws import NAMES, STATISTICS, Draw, Sizes, draw, plain_grpo, plain_logprobs
from plans import each_plan

MASKS = ("attention_mask", "mask")
LABELS = ("target", "true_labels", "shift_labels", "nll_target")
MASKABLE = [name for name in NAMES if name != "KLDIVLoss"]
NOT_PER_POSITION = ("weight", "bias", "preference_labels", "kl", "num_items_in_batch")


def is_labels(name, value):
    """The fused KL's `target` holds probabilities."""
    return name in LABELS and (value is None or not value.is_floating_point())


def with_mask(case, live):
    changes = {}
    for name, value in case.inputs.items():
        if name in MASKS:
            changes[name] = live
        elif is_labels(name, value) and (value is not None or name == "shift_labels"):
            changes[name] = torch.where(live, 1 if value is None else value.clamp(min=0), -100)
    return case.changed(**changes)


def positions(case):
    return case.inputs[case.trained[0]].shape[:-1]


@pytest.mark.parametrize("name", MASKABLE)
def test_everything_masked_gives_finite_results_and_zero_gradients(name, device, route):
    case = draw(name, 1)
    case = with_mask(case, torch.zeros(positions(case), dtype=torch.bool))
    if case.options.get("loss_type") in ("dapo", "cispo", "vespo"):
        case = case.changed(num_items_in_batch=0)
    run = case.to(device, torch.bfloat16).check()
    assert all(output.isfinite().all() for output in run.outputs)
    assert not any(gradient.any() for gradient in run.gradients.values())


@pytest.mark.parametrize("name", NAMES)
def test_no_positions_at_all(name, device, route):
    case = draw(name, 1)
    empty = {
        key: value[:0]
        for key, value in case.inputs.items()
        if isinstance(value, torch.Tensor)
        and value.dim() > 0
        and not key.endswith(("weight", "bias"))
    }
    upstream = [each if each is None or each.dim() == 0 else each[:0] for each in case.upstream]
    run = (
        dataclasses.replace(case.changed(**empty), upstream=upstream)
        .to(device, torch.float32)
        .run()
    )
    assert not run.outputs[0].any()
    assert all(gradient is not None and not gradient.any() for gradient in run.gradients.values())


@pytest.mark.parametrize("garbage", [math.nan, -math.inf, -200.0])
@pytest.mark.parametrize("name", MASKABLE)
def test_masked_positions_may_hold_anything(name, garbage, device, route):
    case = draw(name, 2)
    live = torch.arange(math.prod(positions(case))).view(positions(case)) % 3 != 1
    case = with_mask(case, live)
    spoiled = {}
    for key, value in case.inputs.items():
        per_position = isinstance(value, torch.Tensor) and value.shape[: live.dim()] == live.shape
        masks = key in MASKS or is_labels(key, value)
        if per_position and not masks and not key.endswith(NOT_PER_POSITION):
            spoiled[key] = value.clone()
            spoiled[key][~live] = (
                garbage if value.is_floating_point() else min(2**40, torch.iinfo(value.dtype).max)
            )
    clean, dirty = (
        each.to(device, torch.bfloat16).run() for each in (case, case.changed(**spoiled))
    )
    # The logit metrics of the preference losses do read masked positions.
    skipped = (3, 4) if name.endswith(("POLoss", "KTOLoss")) and "GRPO" not in name else ()
    for index, (a, b) in enumerate(zip(clean.outputs, dirty.outputs, strict=True)):
        assert index in skipped or torch.equal(a, b)
    assert all(map(torch.equal, clean.gradients.values(), dirty.gradients.values()))
    assert not dirty.gradients[case.trained[0]][~live].any()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITHOUT_HEAD])
def test_a_non_finite_live_input_or_upstream_gradient_is_passed_on(name, bad, dtype, device):
    case = draw(name, 2, Sizes(2, 9, 24, 131))
    case = with_mask(case, torch.ones(positions(case), dtype=torch.bool)).to(device, DTYPES[dtype])
    case = case.changed(**{key: None for key in case.options if key.endswith("softcap")})
    case = dataclasses.replace(case, upstream=[None if u is None else u + 9 for u in case.upstream])
    hidden = case.inputs[case.trained[0]].clone()
    hidden.view(-1)[0] = bad
    for run, _ in each_plan(case.changed(**{case.trained[0]: hidden})):
        assert not run.outputs[0].isfinite().all()
        assert not any(gradient.isfinite().all() for gradient in run.gradients.values())
    overflown = [None if each is None else each * bad for each in case.upstream]
    for run, _ in each_plan(dataclasses.replace(case, upstream=overflown)):
        assert not any(gradient.isfinite().all() for gradient in run.gradients.values())


def test_a_nan_row_does_not_reach_the_other_rows(device):
    case = plain_logprobs().to(device, torch.bfloat16)
    hidden = case.inputs["hidden"].clone()
    hidden[0, 0, 0] = math.nan
    want = case.expected()
    for run, _ in each_plan(case.changed(hidden=hidden)):
        assert_close(run.outputs[0][1:], want.outputs[0][1:])
        assert relative_error(run.gradients["hidden"][1:], want.gradients["hidden"][1:]) < 5e-3


def test_on_policy_ratios_are_one_however_rows_are_batched(device, route):
    case = plain_grpo(0, Sizes(6, 50, 128, 4099), beta=0.0, epsilon_low=1e-4, epsilon_high=1e-4)
    case = case.changed(_input=case.inputs["_input"] * 2.5).to(device, torch.bfloat16)
    hidden, weight, bias, ids = (
        case.inputs[k] for k in ("_input", "lin_weight", "bias", "selected_token_ids")
    )
    assert (hidden @ weight.T).max() > 20
    alone = [
        lossd.torch.logprobs(h, weight, i, bias).logp for h, i in zip(hidden, ids, strict=True)
    ]
    for run, _ in each_plan(
        case.changed(old_per_token_logps=torch.stack(alone)), max_rows=77, max_columns=999
    ):
        assert run.outputs[1] == 0


def test_micro_batches_with_the_total_count_add_up_to_the_whole(device, route):
    lengths = torch.tensor([1, 1, 5, 5])
    case = (
        plain_grpo(0, Sizes(4, 5, 24, 131), beta=0.0)
        .changed(
            attention_mask=torch.arange(5) < lengths[:, None],
            advantages=torch.tensor([1.0, 1, -1, -1]),
            old_per_token_logps=None,
            ref_per_token_logps=None,
        )
        .to(device, torch.float32)
    )
    whole = case.check()
    halves = []
    for rows in (slice(0, 2), slice(2, 4)):
        inputs = {
            k: v[rows] if v is not None and k not in ("lin_weight", "bias") else v
            for k, v in case.inputs.items()
        }
        halves.append(dataclasses.replace(case, inputs=inputs | {"num_items_in_batch": 12}).run())
    assert whole.outputs[0].item() == pytest.approx(2 / 3)
    assert sum(half.outputs[0] for half in halves).item() == pytest.approx(2 / 3)
    total = sum(half.gradients["lin_weight"] for half in halves)
    assert relative_error(total, whole.gradients["lin_weight"].double()) < 1e-5
    weighted = dataclasses.replace(
        case, inputs=case.inputs | {"vllm_is_ratio": torch.full((4,), 0.5, device=device)}
    )
    assert weighted.check().outputs[0].item() == pytest.approx(1 / 3)


@pytest.mark.parametrize("loss_type", ["dapo", "sapo", "cispo"])
def test_an_overflowing_ratio_that_is_held_constant_has_no_gradient(loss_type, device):
    case = plain_grpo(beta=0.0, loss_type=loss_type).changed(
        advantages=torch.tensor([1.0, 2, 0, 1])
    )
    old = case.inputs["old_per_token_logps"]
    huge, large = (
        case.changed(old_per_token_logps=old - gap).to(device, torch.float32) for gap in (1e4, 50)
    )
    large.check(huge.run())


def test_discopop_is_finite_far_on_the_wrong_side(device):
    case = draw("FusedLinearDPOLoss").to(device, torch.float32)
    run = dataclasses.replace(case, options={"loss_type": "discopop", "beta": 3000.0}).run()
    margins = run.outputs[6] - run.outputs[7]
    assert margins.min() < -95
    assert run.outputs[0].isfinite()
    assert run.gradients["_input"].isfinite().all()


def test_fp16_gradients_are_scaled_before_they_are_rounded(device, route):
    case = plain_grpo()
    case = dataclasses.replace(
        case, inputs=case.inputs | {"num_items_in_batch": 4e6}, upstream=[65536.0]
    )
    case = case.to(device, torch.float16)
    want = case.expected()
    for run, _ in each_plan(case):
        for name, gradient in want.gradients.items():
            assert relative_error(run.gradients[name], gradient) < 1e-3


@pytest.mark.parametrize("dtype", DTYPES)
def test_scale_then_cap_then_temperature(dtype, device):
    case = plain_logprobs(
        logit_scale=0.5, softcap=30.0, temperature=0.7, outputs=("logp", "entropy", *STATISTICS)
    )
    case = case.changed(hidden=case.inputs["hidden"] * 16).to(device, DTYPES[dtype])
    assert (case.inputs["hidden"] @ case.inputs["weight"].T).max() > 110
    for upstream in (case.upstream, [None, *case.upstream]):
        each = dataclasses.replace(case, upstream=upstream)
        for run, _ in each_plan(each):
            each.check(run)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lift", [-200.0, -41.0, -39.0, 25.0])
def test_targets_far_below_or_above_the_other_logits(lift, dtype, device):
    """Far above, 1 - p is around 1e-8, which fp32 arithmetic on p itself would lose."""
    case = plain_logprobs(0, Sizes(3, 200, 24, 700))
    ids, bias = case.inputs["ids"].clamp(min=1), torch.zeros(700)
    ids[slice(None) if lift > 0 else (1, slice(100, 120))] = 0
    bias[0] = lift
    case = case.changed(ids=ids, bias=bias).to(device, DTYPES[dtype])
    if lift > 0 and dtype == "fp16":
        case = case.changed(bias=case.inputs["bias"] * 0.6)  # fp16 itself ends at 6e-8
    for run, _ in each_plan(case, max_rows=300, max_columns=128):
        case.check(run)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("banned", [-math.inf, -1e9, torch.finfo(torch.bfloat16).min])
def test_a_bias_can_ban_tokens(banned, dtype, device):
    case = plain_logprobs(
        0, Sizes(2, 9, 24, 1100), outputs=("logp", "entropy", "log_sum_sq_probs"), temperature=0.5
    )
    bias = torch.where(torch.arange(1100) < 600, banned, 0.0)
    case = case.changed(ids=case.inputs["ids"].clamp(min=600), bias=bias).to(device, DTYPES[dtype])
    for upstream in (case.upstream, case.upstream * 2):
        each = dataclasses.replace(case, upstream=upstream)
        for run, _ in each_plan(each, max_columns=256):
            each.check(run)


def test_the_entropy_gradient_of_nearly_uniform_rows(device):
    case = plain_logprobs(outputs=("logp", "entropy"))
    case = dataclasses.replace(case, upstream=[None, *case.upstream])
    case.changed(hidden=case.inputs["hidden"] / 64).to(device, torch.bfloat16).check()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_tie_goes_to_the_lowest_id(dtype, device):
    weight = Draw(0).normal(1500, 16, scale=0.1)
    weight[[3, 4, 300, 1499]] = 1
    hidden, ids = torch.ones(5, 16), torch.tensor([3, 4, 300, 1499, 0])
    inputs = {"_input": hidden, "lin_weight": weight, "target": ids}
    case = Case("FusedLinearCrossEntropyLoss", {"return_predicted_tokens": True}, inputs, ())
    case = case.to(device, DTYPES[dtype])
    assert case.run().outputs[1].tolist() == [3] * 5
    out = lossd.torch.logprobs(*case.inputs.values(), outputs=["is_top1"])
    assert out.is_top1.tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_a_teacher_equal_to_the_student_gives_zero(beta, device):
    case = draw("FusedLinearJSD").to(device, torch.bfloat16)
    same = {f"teacher_{part}": case.inputs[f"student_{part}"] for part in ("input", "weight")}
    run = case.changed(jsd_beta=beta, **same).run()
    assert run.outputs[0] == 0
    assert not run.gradients["student_weight"].any()


@pytest.mark.parametrize(
    "name", ["FusedLinearJSDLoss", "FusedLinearCosineSimilarityLoss", "divergence"]
)
def test_a_wider_teacher(name, device, route):
    case = draw(name, 1, Sizes(2, 9, 24, 140))
    cut = {
        key: value[:33]
        for key, value in case.inputs.items()
        if key in ("student_weight", "student_bias")
    }
    if "true_labels" in case.inputs:
        cut["true_labels"] = case.inputs["true_labels"].clamp(max=32)
    case = case.changed(**cut).to(device, torch.float32)
    with pytest.warns(lossd.LossdWarning, match="140 rows to the student's 33"):
        runs = [run for run, _ in each_plan(case)]
    for run in runs:
        case.check(run)


@pytest.mark.parametrize("name", sorted(WITHOUT_HEAD))
def test_given_matrices_are_left_unchanged(name, device):
    case = draw(name).to(device, torch.bfloat16)
    before = {key: value.clone() for key, value in case.inputs.items() if key in MATRICES}
    case.run()
    assert all(torch.equal(value, case.inputs[key]) for key, value in before.items())


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_whose_upstream_gradient_underflows(dtype, device):
    """A saturated sigmoid gives such rows, as when KTO meets a score near -1,000."""
    case = plain_logprobs()
    upstream = torch.cat([torch.ones(2), torch.logspace(-30, -46, 34, dtype=torch.float64).float()])
    case = dataclasses.replace(case, upstream=[upstream.view(4, 9)]).to(device, DTYPES[dtype])
    for run, _ in each_plan(case):
        case.check(run)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_confident_row_with_a_huge_upstream_gradient_does_not_drown_the_rest(dtype, device):
    case = plain_logprobs()
    hidden, weight, ids = (case.inputs[name] for name in ("hidden", "weight", "ids"))
    hidden[0, 0] = 40 * weight[ids[0, 0]]
    case.upstream[0][0, 0] = 1e6
    case = case.to(device, DTYPES[dtype])
    for run, _ in each_plan(case):
        case.check(run)


def test_a_banned_target_has_a_log_probability_of_minus_infinity(device):
    case = plain_logprobs(outputs=("logp", "entropy", "mean_logits"), temperature=2.0)
    bias = torch.zeros(131).index_fill(0, case.inputs["ids"][0, 0], -math.inf)
    logp, entropy, mean = case.changed(bias=bias).to(device, torch.bfloat16).run().outputs
    assert logp[0, 0] == mean[0, 0] == -math.inf
    assert logp[0, 1].isfinite()
    assert entropy.isfinite().all()
    logits, target = torch.tensor([[-math.inf, 0]], device=device), torch.tensor([0], device=device)
    assert lossd.torch.CrossEntropyLoss()(logits, target) == math.inf


@pytest.mark.parametrize("max_rows", [1, 4, 7, 40])
def test_any_rows_may_lack_a_gradient(max_rows, device):
    """The first rows are multiplied before their seeds are known, and gaps close around them."""
    case = plain_logprobs().to(device, torch.float32)
    generator = torch.Generator().manual_seed(max_rows)
    rows = torch.arange(36).view(4, 9)
    patterns = [rows < 3, rows >= 3, rows < 14, rows >= 14, rows == 35]
    patterns += [torch.rand(4, 9, generator=generator) < share for share in (0.2, 0.5, 0.9) * 3]
    for live in patterns:
        each = dataclasses.replace(case, upstream=[case.upstream[0] * live.to(device)])
        with lossd.torch.execution(plan="keep", max_rows=max_rows):
            assert not each.check().gradients["hidden"][~live].any()


@pytest.mark.parametrize("with_logp", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_lse_has_a_gradient(dtype, with_logp, device, route):
    case = plain_logprobs(outputs=("logp", "lse"), temperature=0.7, softcap=6.0)
    of_lse = Draw(1).normal(*positions(case))
    for scale in (1.0, 0.01):  # The smaller leaves the kept matrix as it is.
        upstream = [case.upstream[0].sign() if with_logp else None, scale * of_lse]
        each = dataclasses.replace(case, upstream=upstream).to(device, DTYPES[dtype])
        for run, _ in each_plan(each):
            each.check(run)


def test_an_unused_lse_changes_nothing(device):
    case = plain_logprobs().to(device, torch.bfloat16)
    with lossd.torch.execution() as trace:
        plain, with_lse = case.run(), case.changed(outputs=("logp", "lse")).run()
    assert trace.backward[0] == trace.backward[1]
    assert all(map(torch.equal, plain.gradients.values(), with_lse.gradients.values()))


@pytest.mark.parametrize("mask", [-1e27, -1e30, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_finite_mask_leaves_its_token_a_finite_log_probability(dtype, mask, device, route):
    x, w = (torch.randn(n, 16, device=device, dtype=DTYPES[dtype]) for n in (2, 40))
    ids = torch.tensor([3, 5], device=device)
    bias = torch.zeros(40, device=device).index_fill(0, ids[0], mask)
    logits = x.float() @ w.float().T + bias
    want = logits.double().log_softmax(-1)[[0, 1], ids].float()
    hard = lossd.torch.FusedLinearJSDLoss(weight_hard_loss=1.0, weight_soft_loss=0.0)
    for got in (
        lossd.torch.logprobs(x, w, ids, bias).logp,
        -lossd.torch.FusedLinearCrossEntropyLoss(reduction="none")(w, x, ids, bias),
        -lossd.torch.CrossEntropyLoss(reduction="none")(logits, ids),
        -torch.stack([hard(x[[i]], w, x[[i]], w, ids[[i]], bias, bias) for i in range(2)]),
    ):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
    halved = lossd.torch.logprobs(x, w, ids, bias, temperature=2.0).logp[0]
    torch.testing.assert_close(halved, want[0] / 2)


def given_logits(name, student, teacher, **options):
    """A distillation loss whose heads are the identity."""
    eye = torch.eye(student.shape[1])
    inputs = {"student_input": student, "student_weight": eye}
    inputs |= {"teacher_input": teacher, "teacher_weight": eye}
    return Case(name, options, inputs, ("student_input",))


@pytest.mark.parametrize("agree", [True, False])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_a_divergence_between_confident_models(beta, agree, device):
    student, teacher = Draw(0).normal(2, 8, 200)
    student[:, 7], teacher[:, 7 if agree else 90] = 20.0, 23.0
    case = given_logits("FusedLinearJSD", student, teacher, jsd_beta=beta)
    case = case.to(device, torch.float32)
    want = case.expected()
    for run, _ in each_plan(case):
        case.check(run)
        assert relative_error(run.outputs[0].detach(), want.outputs[0].detach()) < 1e-5


def test_the_hard_loss_of_a_confident_student(device):
    student, teacher = Draw(0).normal(2, 8, 200)
    student[:, 7] = 20.0
    case = given_logits("FusedLinearJSDLoss", student, teacher, weight_soft_loss=0.0)
    case.inputs["true_labels"] = torch.full((8,), 7)
    case.to(device, torch.float32).check()


@pytest.mark.parametrize("beta", [1e-7, 1e-3, 1 - 1e-3, 1 - 1e-9])
def test_jensen_shannon_near_the_ends_of_beta(beta, device):
    student, teacher = Draw(0).normal(2, 8, 200, scale=3)
    given = {"log_q": student.log_softmax(-1), "log_p": teacher.log_softmax(-1)}
    for case in (
        given_logits("FusedLinearJSD", student, teacher, jsd_beta=beta),
        Case("JSD", {"beta": beta}, given, ("log_q",)),
    ):
        each = case.to(device, torch.float32)
        got, want = each.check().outputs[0], each.expected().outputs[0]
        assert relative_error(got.detach(), want.detach()) < 1e-5


@pytest.mark.parametrize("temperature", [1e-5, 1e-7])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_sampled_entropy_gradient_at_a_tiny_temperature(dtype, temperature, device):
    case = plain_logprobs(outputs=("logp", "entropy"), temperature=temperature)
    case = dataclasses.replace(case, upstream=case.upstream * 2).to(device, DTYPES[dtype])
    with lossd.torch.backward_mode("sampled", seed=0), lossd.torch.execution(plan="sampled"):
        got = case.run()
    for name, want in case.expected().gradients.items():
        assert relative_error(got.gradients[name], want) < GRADIENT_ERROR[DTYPES[dtype]]
