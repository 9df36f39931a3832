"""Real sizes, which only a GPU gets through in reasonable time."""

import pytest
import torch

import lossd.torch
from cases import Case, relative_error

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.cuda.empty_cache()


def head(rows, width, vocab, spread=3.0):
    generator = torch.Generator("cuda").manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16, generator=generator)

    ids = torch.randint(vocab, (rows,), device="cuda", generator=generator)
    return (
        normal(rows, width),
        normal(vocab, width).mul_(spread / width**0.5),
        ids,
        normal(rows).float(),
    )


def step(hidden, weight, ids, upstream):
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    if hidden.dtype == torch.float64:
        logp = (hidden @ weight.T).log_softmax(-1).gather(1, ids[:, None])[:, 0]
    else:
        logp = lossd.torch.logprobs(hidden, weight, ids).logp
    logp.backward(upstream.to(logp.dtype))
    return logp.detach(), hidden.grad, weight.grad


@pytest.mark.parametrize("plan", ["keep", "row_chunks"])
def test_a_bias_is_summed_beside_a_narrow_product(plan, gpu):
    hidden, weight, ids, _ = head(9000, 136, 65_537)
    inputs = {"_input": hidden, "lin_weight": weight, "bias": weight[:, 0] * 3, "target": ids}
    case = Case("FusedLinearCrossEntropyLoss", {}, inputs, ("_input", "lin_weight", "bias"))
    with lossd.torch.execution(plan=plan, max_rows=4500 if plan == "row_chunks" else None):
        first, second = case.check(), case.run()
    assert all(map(torch.equal, first.gradients.values(), second.gradients.values()))


@pytest.mark.parametrize("rows", ["flat", "peaked", "sunk", "outshone"])
def test_accuracy_at_a_real_size(rows, gpu):
    hidden, weight, ids, upstream = head(600, 4096, 128_256, 3.0 if rows == "flat" else 1.5)
    if rows != "flat":
        # Eight likely tokens a row, from which the target is sampled.
        for shift in range(8):
            hidden += (9 - 0.4 * shift + upstream.roll(shift)[:, None]).bfloat16() * weight[
                ids.roll(shift)
            ]
        logits = hidden.float() @ weight.float().T
        ids = torch.multinomial(logits.softmax(-1), 1)[:, 0]
    if rows == "sunk":
        # One shared direction puts every target 200 nats below the top.
        weight[:, 0], hidden[:, 0], ids = 0, 16, ids % 50
        weight[:50, 0] = -11.5
    if rows == "outshone":
        # So do three other tokens with logits near 200.
        rivals = weight[-3:].float()
        lifted = hidden.float() + (205 - hidden.float() @ rivals.T) @ torch.linalg.pinv(rivals).T
        hidden, ids = lifted.bfloat16(), ids.roll(9) % 100_000
    want = step(hidden.double(), weight.double(), ids, upstream)
    low, high = {"flat": (-20, -12), "peaked": (-2.5, 0)}.get(rows, (-230, -200))
    assert low < want[0].mean() < high
    for plan in ("keep", "recompute"):
        for kernels in ("best", "blas"):
            with lossd.torch.execution(plan=plan, kernels=kernels):
                got = step(hidden, weight, ids, upstream)
            errors = float((got[0] - want[0]).abs().max()), *map(relative_error, got[1:], want[1:])
            print(rows, plan, kernels, "logp %.1e, hidden %.1e, weight %.1e" % errors)  # noqa: UP031
            assert errors[0] < 5e-4
            assert max(errors[1:]) < 4e-3


@pytest.mark.parametrize("plan", ["keep", "recompute"])
def test_a_hundred_reruns_give_the_same_bits(plan, gpu):
    inputs = head(1100, 4096, 128_256)
    with lossd.torch.execution(plan=plan):
        first = step(*inputs)
        assert all(all(map(torch.equal, first, step(*inputs))) for _ in range(100))


@pytest.mark.parametrize("vocab", [50_257, 151_665, 262_208])
def test_real_vocabularies_stay_on_the_fused_kernels(vocab, hopper):
    hidden, weight, ids, upstream = head(300, 256, vocab)
    ids[:2] = torch.tensor([0, vocab - 1])
    want = step(hidden.double(), weight.double(), ids, upstream)
    for plan in ("keep", "recompute"):
        with lossd.torch.execution(plan=plan) as trace:
            got = step(hidden, weight, ids, upstream)
        assert {report.kernels for report in trace.forward + trace.backward} == {"hopper"}
        assert (got[0] - want[0]).abs().max() < 1e-4
        assert max(map(relative_error, got[1:], want[1:])) < 4e-3


@pytest.mark.parametrize("kernels", ["best", "blas"])
def test_a_kept_matrix_past_two_to_the_31_entries(kernels, gpu):
    hidden, weight, ids, upstream = head(14_200, 16, 151_936)
    upstream[:-50] *= 1e-9
    with lossd.torch.execution(plan="keep", kernels=kernels):
        got = step(hidden, weight, ids, upstream)
    want = step(hidden[-50:].double(), weight.double(), ids[-50:], upstream[-50:])
    assert (got[0][-50:] - want[0]).abs().max() < 1e-4
    assert relative_error(got[1][-50:], want[1]) < 4e-3
    assert relative_error(got[2], want[2]) < 4e-3


@pytest.mark.parametrize("kernels", ["best", "blas"])
@pytest.mark.parametrize("plan", ["keep", "recompute"])
def test_a_head_past_two_to_the_31_entries(plan, kernels, gpu):
    hidden, weight, ids, upstream = head(8, 8192, 262_208)
    ids[:] = 262_207
    with lossd.torch.execution(plan=plan, kernels=kernels):
        logp, of_hidden, of_weight = step(hidden, weight, ids, upstream)
    parts = weight.split(16384)
    p = torch.cat([hidden.double() @ part.double().T for part in parts], 1).softmax(-1)
    assert (logp - p[:, -1].log()).abs().max() < 5e-4
    of_logits = -upstream[:, None] * p
    of_logits[:, -1] += upstream
    want = sum(g @ part.double() for g, part in zip(of_logits.split(16384, 1), parts, strict=True))
    assert relative_error(of_hidden, want) < 4e-3
    assert relative_error(of_weight[-999:], of_logits[:, -999:].T @ hidden.double()) < 4e-3


def test_given_logits_past_two_to_the_31_entries(gpu):
    logits = torch.randn(14_200, 151_936, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    target = torch.full((14_200,), 151_935, device=gpu)
    lossd.torch.CrossEntropyLoss(reduction="sum")(logits, target).backward()
    last = logits[-9:].detach().double().requires_grad_()
    torch.nn.functional.cross_entropy(last, target[-9:], reduction="sum").backward()
    assert relative_error(logits.grad[-9:], last.grad) < 4e-3


@pytest.mark.parametrize(
    ("mode", "frozen", "workspace"),
    [
        ("fp8", False, None),
        ("fp8", True, None),
        ("sampled,fp8", False, None),
        ("fp8", False, "384MiB"),
    ],
)
def test_a_large_step_of_flat_rows_is_in_fp8_unforced(mode, frozen, workspace, hopper):
    hidden, weight, ids, upstream = head(32_768, 4096, 100_003, 1.5)
    leaves = [hidden.requires_grad_(), *([] if frozen else [weight.requires_grad_()])]

    def gradients():
        return torch.autograd.grad(lossd.torch.logprobs(hidden, weight, ids).logp, leaves, upstream)

    want = gradients()
    with lossd.torch.backward_mode(mode), lossd.torch.execution(workspace=workspace) as trace:
        got = gradients()
    assert trace.backward[0].plan == "fp8"
    assert all(relative_error(a, b.double()) < 3.5e-3 for a, b in zip(got, want, strict=True))
