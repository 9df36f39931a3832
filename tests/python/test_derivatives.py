"""Every way to ask PyTorch for a derivative gets the right one or an error of lossd's."""

import dataclasses

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx

import lossd.torch
from cases import flatten, relative_error
from draws import NAMES, draw, plain_grpo, plain_logprobs

CASE = plain_logprobs().to("cpu", torch.float32)


def logp(hidden):
    return CASE.call(CASE.inputs | {"hidden": hidden}).logp


def total(hidden):
    return logp(hidden).sum()


def dual(value):
    return forward_ad.make_dual(value, torch.ones_like(value))


def batched_gradients(hidden):
    return torch.autograd.grad(total(hidden), hidden, torch.ones(2), is_grads_batched=True)


def vmap_of_backward(hidden):
    loss = total(hidden)
    return torch.vmap(lambda scale: torch.autograd.grad(loss, hidden, scale))(torch.ones(2))


def forward_over_reverse(hidden):
    loss = total(hidden)
    with forward_ad.dual_level():
        return torch.autograd.grad(loss, hidden, dual(torch.tensor(1.0)))


def on_another_thread(hidden):
    return lossd.torch.submit(total, hidden).result()


MECHANISMS = {
    "grad": (torch.func.grad(total), "torch.func"),
    "vjp": (lambda h: torch.func.vjp(total, h), "torch.func"),
    "jvp": (lambda h: torch.func.jvp(total, (h,), (h,)), "torch.func"),
    "jacrev": (torch.func.jacrev(logp), "torch.func"),
    "jacfwd": (torch.func.jacfwd(logp), "torch.func"),
    "hessian": (torch.func.hessian(total), "torch.func"),
    "vmap": (lambda h: torch.vmap(total)(h[None]), "torch.func"),
    "functionalize": (torch.func.functionalize(total), "torch.func"),
    "grad of submit": (torch.func.grad(on_another_thread), "hidden: .*torch.func"),
    "vmap of backward": (vmap_of_backward, "torch.func"),
    "batched gradients": (batched_gradients, "is_grads_batched"),
    "vectorised jacobian": (lambda h: functional.jacobian(logp, h, vectorize=True), "batched"),
    "forward jacobian": (
        lambda h: functional.jacobian(logp, h, vectorize=True, strategy="forward-mode"),
        "forward-mode",
    ),
    "forward over reverse": (forward_over_reverse, "gradient of logp: .*forward-mode"),
    "jvp by two backward passes": (lambda h: functional.jvp(total, h, h), "create_graph"),
    "make_fx": (lambda h: make_fx(total)(h), "make_fx"),
    "jit.trace": (lambda h: torch.jit.trace(total, h), "jit.trace"),
    "hvp": (lambda h: functional.hvp(total, h, h), "create_graph"),
}


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_mechanism_that_cannot_see_through_a_call_is_refused(name):
    ask, cause = MECHANISMS[name]
    with pytest.raises(lossd.InvalidArgumentError, match=cause):
        ask(CASE.leaves()["hidden"])


def test_a_jacobian_of_one_gradient_at_a_time_is_right():
    hidden = CASE.inputs["hidden"]
    got = functional.jacobian(lambda h: logp(h).sum(-1), hidden)
    want = dataclasses.replace(CASE, upstream=None).expected().gradients["hidden"]
    assert relative_error(got.sum(0), want) < 1e-5


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_tangent_is_refused_on_a_trained_input_and_ignored_on_a_constant(name, gradients):
    case = draw(name).to("cpu", torch.float32)
    want = flatten(case.call(case.inputs))[0]
    with forward_ad.dual_level(), torch.set_grad_enabled(gradients):
        for key, value in case.inputs.items():
            if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
                continue
            inputs = case.leaves() | {key: dual(value)}
            if key in case.trained:
                with pytest.raises(lossd.InvalidArgumentError, match=f"{key}: .*forward-mode"):
                    case.call(inputs)
            else:
                got, tangent = forward_ad.unpack_dual(flatten(case.call(inputs))[0])
                torch.testing.assert_close(got, want)
                assert tangent is None


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", NAMES)
def test_an_option_that_asks_for_a_derivative_is_refused_and_a_detached_one_works(name):
    case = draw(name).to("cpu", torch.float32)
    want = flatten(case.call(case.inputs))[0]
    for key, value in case.options.items():
        if not isinstance(value, float | torch.Tensor):
            continue
        option = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value

        def call(given, key=key):
            changed = dataclasses.replace(case, options=case.options | {key: given})
            return flatten(changed.call(case.inputs))[0]

        learned = torch.nn.Parameter(option)
        with pytest.raises(lossd.InvalidArgumentError, match=f"{key}: .*detach"):
            call(learned)
        with forward_ad.dual_level(), pytest.raises(lossd.InvalidArgumentError, match=key):
            call(dual(option))
        assert torch.equal(call(learned.detach()), want)
        with torch.no_grad():
            assert torch.equal(call(learned), want)


def test_class_weights_that_require_a_gradient_are_refused_as_in_pytorch():
    weight, logits = torch.ones(3, requires_grad=True), torch.eye(3)
    with pytest.raises(lossd.InvalidArgumentError, match=r"^weight: .*detach"):
        lossd.torch.CrossEntropyLoss(weight)(logits, torch.arange(3))
    with pytest.raises(lossd.InvalidArgumentError, match=r"^ce_weight: .*detach"):
        lossd.torch.FusedLinearCrossEntropyLoss(weight)(logits, logits, torch.arange(3))


def test_advantages_that_require_a_gradient_stay_constant():
    case = plain_grpo().to("cpu", torch.float32)
    advantages = case.inputs["advantages"].clone().requires_grad_()
    case.check(case.run(lambda inputs: case.call(inputs | {"advantages": advantages})))
    assert advantages.grad is None
