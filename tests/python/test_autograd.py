"""How steps behave inside a trainer's graph."""

import dataclasses
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lossd.torch
from cases import Run, flatten, relative_error
from draws import Sizes, draw, plain_grpo, plain_logprobs
from plans import PLANS, applies, forced

NAMES = ("FusedLinearGRPOLoss", "logprobs", "FusedLinearDPOLoss", "FusedLinearJSDLoss", "JSD")
RUNS = [(name, plan) for name in NAMES for plan in PLANS if applies(draw(name), plan)]


def limits(plan):
    return lossd.torch.execution(plan=plan, max_rows=7, max_columns=23)


def finish(case, inputs, outputs):
    return Run(outputs, {name: inputs[name].grad for name in case.trained})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "plan"), RUNS)
def test_retain_graph_allows_a_second_backward(name, plan, seed, device, route):
    case = draw(name, seed).to(device, torch.float32)
    inputs = case.leaves()
    with limits(plan):
        outputs = flatten(case.call(inputs))
    (0.25 * case.scalar(outputs)).backward(retain_graph=True)
    (0.75 * case.scalar(outputs)).backward()
    case.check(finish(case, inputs, outputs))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("name", "plan"), RUNS)
def test_activation_checkpointing(name, plan, reentrant, device, route):
    case = draw(name, 4).to(device, torch.float32)

    def checkpointed(inputs):
        def call(*trained):
            made = {key: value * 1 for key, value in zip(case.trained, trained, strict=True)}
            with limits(plan):
                return tuple(flatten(case.call(inputs | made)))

        return checkpoint(call, *(inputs[key] for key in case.trained), use_reentrant=reentrant)

    case.check(case.run(checkpointed))


@pytest.mark.parametrize(("name", "plan"), RUNS)
def test_three_forwards_before_one_backward(name, plan, device, route):
    cases = [draw(name, seed).to(device, torch.float32) for seed in (5, 6, 7)]
    inputs = [case.leaves() for case in cases]
    with limits(plan):
        outputs = [flatten(case.call(given)) for case, given in zip(cases, inputs, strict=True)]
    sum(case.scalar(out) for case, out in zip(cases, outputs, strict=True)).backward()
    for case, given, out in zip(cases, inputs, outputs, strict=True):
        case.check(finish(case, given, out))


def test_a_later_step_evicts_an_earlier_one_which_recomputes(device, monkeypatch):
    monkeypatch.setenv("LOSSD_WORKSPACE", "1MiB")
    cases = [
        plain_grpo(seed, Sizes(4, 20, 16, 1400)).to(device, torch.float32) for seed in range(3)
    ]
    inputs = [case.leaves() for case in cases]
    with lossd.torch.execution() as trace:
        outputs = [flatten(case.call(given)) for case, given in zip(cases, inputs, strict=True)]
    for case, given, out in reversed(list(zip(cases, inputs, outputs, strict=True))):
        out[0].backward()
        case.check(finish(case, given, out))
    assert [report.plan for report in trace.forward] == ["keep"] * 3
    assert [report.plan for report in trace.backward] == ["keep", "recompute", "recompute"]


@pytest.mark.parametrize("plan", PLANS)
def test_the_weight_may_be_freed_and_refilled_between_the_passes(plan, device, route):
    """As FSDP does with reshard_after_forward."""
    case = plain_grpo().to(device, torch.float32)
    inputs = case.leaves()
    weight = inputs["lin_weight"] = inputs["lin_weight"].detach().clone().requires_grad_()
    with limits(plan):
        outputs = flatten(case.call(inputs))
    size = weight.untyped_storage().nbytes()
    weight.data.fill_(torch.nan)
    weight.untyped_storage().resize_(0)
    _decoy = torch.full_like(case.inputs["lin_weight"], torch.nan)
    weight.untyped_storage().resize_(size)
    weight.data.copy_(case.inputs["lin_weight"])
    outputs[0].backward()
    case.check(finish(case, inputs, outputs))


def test_a_freed_teacher_matters_only_when_it_must_be_read_again(device):
    case = draw("FusedLinearJSD").to(device, torch.float32)
    inputs = case.leaves() | {"teacher_weight": case.inputs["teacher_weight"].clone()}
    outputs = flatten(case.call(inputs))
    inputs["teacher_weight"].untyped_storage().resize_(0)
    case.scalar(outputs).backward(retain_graph=True)
    case.check(finish(case, inputs, outputs))
    with pytest.raises(ValueError, match="teacher_weight: was changed or freed"):
        case.scalar(outputs).backward()


def test_an_in_place_change_between_the_passes_raises(device, route):
    case = plain_grpo().to(device, torch.float32)
    inputs = case.leaves()
    loss, _ = case.call(inputs)
    with torch.no_grad():
        inputs["lin_weight"] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_kept(mode, device, route):
    case = plain_logprobs().to(device, torch.float32)
    with mode(), lossd.torch.execution() as trace:
        out = case.call(case.leaves())
    assert [report.plan for report in trace.forward] == ["direct"]
    assert not out.logp.requires_grad
    assert relative_error(out.logp, case.expected().outputs[0].detach()) < 1e-6


def test_constants_get_no_gradient_and_may_come_from_inference_mode(device, route):
    case = draw("FusedLinearDPOLoss").to(device, torch.float32)
    with torch.inference_mode():
        frozen = {key: case.inputs[key].clone() for key in ("ref_input", "target")}
    weight = case.inputs["ref_weight"].clone().requires_grad_()
    run = case.check(case.run(lambda inputs: case.call(inputs | frozen | {"ref_weight": weight})))
    assert weight.grad is None
    assert [output.requires_grad for output in run.outputs] == [True] + [False] * 7


def test_the_loss_can_be_changed_in_place(device):
    case = dataclasses.replace(plain_grpo().to(device, torch.float32), upstream=[0.25])
    inputs = case.leaves()
    loss, metrics = case.call(inputs)
    whole = loss.detach().clone()
    loss /= 4
    loss.backward()
    case.check(finish(case, inputs, [whole, *metrics]))


def test_sliced_and_transposed_inputs(device, route):
    case = plain_grpo().to(device, torch.bfloat16)

    def scattered(value):
        return (
            torch.stack([value, value], -1)[..., 1] if value.dim() != 2 else value.T.contiguous().T
        )

    def shifted(value):
        return torch.cat([value.flatten()[:1], value.flatten()])[1:].view(value.shape)

    for change in (scattered, shifted):
        case.check(
            case.run(lambda inputs, f=change: case.call({k: f(v) for k, v in inputs.items()}))
        )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("hidden", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16])
def test_mixed_types_multiply_in_one_and_each_gets_its_own_back(hidden, weight, autocast, device):
    case = plain_logprobs().to(device, torch.float32)
    want = case.expected()
    mixed = case.changed(
        hidden=case.inputs["hidden"].to(hidden), weight=case.inputs["weight"].to(weight)
    )
    with torch.autocast(device, torch.bfloat16, autocast):
        got = mixed.run()
    for name, dtype in (("hidden", hidden), ("weight", weight)):
        error = relative_error(got.gradients[name], want.gradients[name])
        assert got.gradients[name].dtype == dtype
        rounded = autocast or torch.bfloat16 in (hidden, dtype)
        assert 1e-5 < error < 5e-3 if rounded else error < 1e-5


def test_tied_embeddings_add_both_uses(device, route):
    case = plain_logprobs().to(device, torch.float32)
    ids = case.inputs["ids"]
    ours, theirs = (case.inputs["weight"].clone().requires_grad_() for _ in range(2))
    lossd.torch.logprobs(ours[ids.roll(1)], ours, ids).logp.sum().backward()
    (theirs[ids.roll(1)] @ theirs.T).log_softmax(-1).gather(-1, ids[..., None]).sum().backward()
    assert relative_error(ours.grad, theirs.grad.double()) < 1e-5


@pytest.mark.parametrize("plan", PLANS)
def test_masked_and_clipped_rows_are_skipped(plan, device, route):
    case = plain_grpo(beta=0.0).to(device, torch.float32)
    case.inputs["advantages"][0] = 0
    with forced(case, plan) as trace:
        run = case.check()
    live = int(case.inputs["attention_mask"].sum())
    clipped = round(float(run.outputs[1]) * live)
    assert clipped > 0
    assert trace.forward[0].rows == live == 30
    assert trace.backward[0].rows == live - 9 - clipped


def test_work_follows_a_side_stream(gpu):
    case = plain_grpo().to(gpu, torch.float32)
    late = torch.zeros_like(case.inputs["_input"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(case.inputs["_input"])
        run = case.changed(_input=late).run()
    torch.cuda.synchronize()
    case.check(run)


def test_gpu_memory_comes_from_pytorch_and_goes_back(gpu):
    case = plain_grpo(0, Sizes(4, 64, 64, 5000)).to(gpu, torch.bfloat16)
    gc.collect()
    before = torch.cuda.memory_allocated()
    loss = case.call(case.leaves())
    assert torch.cuda.memory_allocated() > before + 250 * 5000 * 2
    del loss
    assert torch.cuda.memory_allocated() == before


def test_a_short_gpu_gets_a_leaner_plan(gpu, monkeypatch):
    monkeypatch.setenv("LOSSD_WORKSPACE", "3GiB")
    case = plain_logprobs(0, Sizes(4, 1024, 64, 100_000)).to(gpu, torch.bfloat16)
    want = case.run()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 400e6) / total)
    try:
        with lossd.torch.execution() as trace:
            got = case.run()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trace.forward[0].plan == "keep_part"
    assert relative_error(got.gradients["weight"], want.gradients["weight"].double()) < 5e-3


def test_upstream_gradients_without_plain_memory(device):
    case = plain_logprobs().to(device, torch.float32)
    first = torch.zeros(4, 1, dtype=torch.int64, device=device)

    def gradient(of):
        inputs = case.leaves()
        return torch.autograd.grad(of(case.call(inputs).logp).sum(), inputs["weight"])[0]

    assert not gradient(torch.sgn).any()
    sparse = gradient(lambda logp: logp.gather(1, first, sparse_grad=True))
    assert torch.equal(sparse, gradient(lambda logp: logp[:, 0]))


def test_a_second_derivative_is_refused():
    case = plain_grpo()
    inputs = case.leaves()
    with pytest.raises(lossd.Error, match="create_graph"):
        torch.autograd.grad(case.call(inputs)[0], inputs["_input"], create_graph=True)


def test_a_constant_may_change_between_the_passes_but_is_then_never_read(device, route):
    case = draw("FusedLinearDPOLoss").to(device, torch.float32)
    inputs = case.leaves() | {"ref_input": case.inputs["ref_input"].clone()}
    outputs = flatten(case.call(inputs))
    inputs["ref_input"].mul_(2)
    case.scalar(outputs).backward(retain_graph=True)
    case.check(finish(case, inputs, outputs))
    if route:
        with pytest.raises(lossd.Error, match="ref_input: was changed or freed"):
            case.scalar(outputs).backward()
