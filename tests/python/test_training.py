"""What a training loop does around a loss: updates, micro-batches, autocast, compiling, forking."""

import functools
import itertools

import pytest
import torch

import draws
import lossd
import tiny
from cases import relative_error
from lossd.torch import FusedLinearCrossEntropyLoss, FusedLinearGRPOLoss, logprobs
from servers import Server


def problem(device="cpu", seed=0):
    torch.manual_seed(seed)
    hidden = torch.randn(4, 12, tiny.H, device=device, requires_grad=True)
    weight = (torch.randn(tiny.V, tiny.H, device=device) * 5 / 8).requires_grad_()
    return hidden, weight, torch.randint(tiny.V, (4, 12), device=device)


def exact_logp(hidden, weight, ids):
    return tiny.logp_and_entropy(hidden.double() @ weight.double().T, ids)[0]


def test_logp_follows_unseen_updates_and_a_restart(device, tmp_path):
    hidden, weight, ids = problem(device)
    address = f"unix:{tmp_path}/socket"
    seen = []

    def score():
        logp = logprobs(hidden, weight, ids).logp
        assert (logp - exact_logp(hidden, weight, ids)).abs().max() <= 1e-4
        seen.append(logp.detach())
        return logp

    with Server(device=device, listen=address) as first, lossd.connect(address):
        score().sum().backward()
        torch.optim.AdamW([weight], lr=0.01, fused=True).step()
        score()
        weight.data[ids[0, 0], 0] += 1
        score()
        first.stop()
        weight.data[ids[0, 1], 0] += 1
        with Server(device=device, listen=address):
            score()
    assert all((after - before).abs().max() > 1e-2 for before, after in itertools.pairwise(seen))


@pytest.mark.parametrize("fused", [False, True], ids=["logprobs", "cross-entropy"])
def test_scaled_micro_batches_accumulate(fused, device, route):
    hidden, weight, ids = problem(device)
    live = torch.rand(ids.shape, device=device) < 0.7
    live[2] = False
    scales = torch.tensor([1, 0.25, 3, 1024], device=device)
    total = -(exact_logp(hidden, weight, ids) * live * scales[:, None]).sum()
    want_hidden, want_weight = torch.autograd.grad(total, (hidden, weight))
    for i, scale in enumerate(scales):
        if fused:
            labels = ids[i].masked_fill(~live[i], -100)
            loss = FusedLinearCrossEntropyLoss(reduction="sum")(weight, hidden[i], labels)
        else:
            loss = -logprobs(hidden[i], weight, ids[i], mask=live[i]).logp.sum()
        (loss * scale).backward()
    assert relative_error(weight.grad, want_weight) <= 1e-5
    assert not hidden.grad[2].any()
    for i in (0, 1, 3):
        assert relative_error(hidden.grad[i], want_hidden[i]) <= 1e-5


def test_sliced_bf16_under_autocast_is_within_twice_pytorchs_error(device, route):
    hidden, weight, ids = problem(device)
    hidden = hidden.detach().bfloat16().requires_grad_()
    upstream = torch.randn(4, 11, device=device)

    def results(score, autocast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logp = score(hidden[:, :-1], weight, ids[:, 1:])
        return logp.detach(), *torch.autograd.grad((logp * upstream).sum(), (hidden, weight))

    exact = results(exact_logp, False)
    theirs = results(lambda h, w, i: tiny.logp_and_entropy((h @ w.T).float(), i)[0], True)
    ours = results(lambda h, w, i: logprobs(h, w, i).logp, True)
    assert [value.dtype for value in ours] == [torch.float32, torch.bfloat16, torch.float32]
    for got, peer, want in zip(ours, theirs, exact, strict=True):
        assert relative_error(got, want) <= 2 * relative_error(peer, want)


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Linear(tiny.H, tiny.H)
        self.head = torch.nn.Linear(tiny.H, tiny.V)
        self.loss = FusedLinearGRPOLoss(beta=0.0)

    def forward(self, inputs, ids):
        hidden = self.body(inputs).tanh()
        mask, advantages = ids > 100, inputs[:, 0, 0]
        loss, _ = self.loss(hidden, self.head.weight, ids, mask, advantages, self.head.bias)
        return 2 * loss


def test_a_loss_between_compiled_layers(device, route):
    model = Policy().to(device)
    backend = "inductor" if device == "cuda" else "aot_eager"  # the CPU's takes a minute of g++
    compiled = torch.compile(model, backend=backend)
    for seed in range(2):
        inputs, _, ids = problem(device, seed)
        results = []
        for module in (model, compiled):
            model.zero_grad()
            loss = module(inputs.detach(), ids)
            loss.backward()
            results.append((loss.item(), tiny.gradients(model)))
        assert results[1][0] == pytest.approx(results[0][0], rel=1e-5)
        tiny.assert_same_gradients(results[1][1], results[0][1], 1e-5)


@pytest.mark.parametrize("name", draws.NAMES)
def test_every_loss_under_torch_compile(name):
    case = draws.draw(name)
    target = getattr(lossd.torch, name)
    is_class = isinstance(target, type)
    loss = target(**case.options) if is_class else functools.partial(target, **case.options)
    want = case.run()
    torch.compiler.reset()
    got = case.run(torch.compile(lambda inputs: loss(**inputs), backend="aot_eager"))
    torch.testing.assert_close(vars(got), vars(want), rtol=0, atol=0, equal_nan=True)


def test_the_layers_and_the_loss_are_one_graph_that_is_compiled_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append([getattr(node.target, "__name__", node.target) for node in graph.graph.nodes])
        return graph

    torch.compiler.reset()
    model = Policy()
    train = torch.compile(lambda *inputs: model(*inputs).backward(), backend=backend)
    for seed in range(3):
        inputs, _, ids = problem(seed=seed)
        train(inputs.detach(), ids)
    forward, backward = graphs
    assert {"tanh", "forward", "mul"} <= set(forward)
    assert "backward" in backward


def test_training_goes_on_beside_forked_loader_workers(device, route):
    hidden, weight, ids = problem(device)
    rows = list(zip(hidden.detach().cpu(), ids.cpu(), strict=True))
    loader = torch.utils.data.DataLoader(rows, 2, num_workers=2, multiprocessing_context="fork")
    (want,) = torch.autograd.grad(exact_logp(hidden, weight, ids).sum(), weight)
    for _ in range(2):  # the second epoch forks a process that has called lossd
        weight.grad = None
        for some_hidden, some_ids in loader:
            logprobs(some_hidden.to(device), weight, some_ids.to(device)).logp.sum().backward()
        assert relative_error(weight.grad, want) <= 1e-5
