"""The benchmark's workloads. Each is a set of inputs and one step for every contender."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid

Step = Callable[[], Tensor]
Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]  # hidden, weight, ids -> log-probabilities

VOCAB = 128_256
LENGTH = 1024


@dataclasses.dataclass
class Workload:
    trained: list[Tensor]
    # (hidden, weight) of each unavoidable logits product. The first is trained.
    products: list[tuple[Tensor, Tensor]]
    rows_with_gradient: int
    # The loss in plain PyTorch, given the function that forms fp32 logits.
    plain: Callable[[Callable[..., Tensor]], Tensor]
    # Built on demand, as a peer may not be installed.
    fused: dict[str, Callable[[], Step]]
    lean_workspace: str = "512MiB"


def randn(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=std)


def model(
    tokens: int, width: int, vocab: int = VOCAB, length: int = LENGTH
) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states [B, T, H], a weight that gives the logits a spread of 3, and random ids."""
    shape = (max(tokens // length, 1), min(tokens, length))
    hidden, weight = randn(*shape, width), randn(vocab, width, std=3 * width**-0.5)
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocab, shape).cuda()


def drifted(*tensors: Tensor) -> list[Tensor]:
    return [
        tensor.detach() + tensor.detach() * randn(*tensor.shape, std=0.01) for tensor in tensors
    ]


def rounded_logits(*arguments: Tensor) -> Tensor:
    return linear(*arguments).float()


def pick(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.gather(-1, ids.unsqueeze(-1)).squeeze(-1) - logits.logsumexp(-1)


def behaviour_logps(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    with torch.no_grad():
        rows = [pick(rounded_logits(x, weight), y) for x, y in zip(hidden, ids, strict=True)]
    return torch.stack(rows) + 0.05 * torch.randn(ids.shape, device="cuda")


def clipped_objective(logp: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    ratio = torch.exp(logp - old)
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))


def find(path: str) -> Any:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def classes(
    name: str, options: dict[str, Any], *inputs: Any, **named: Any
) -> dict[str, Callable[[], Step]]:
    """lossd's class and Liger-Kernel's, which take the same arguments."""

    def build(path: str) -> Step:
        loss = find(path)(**options)

        def step() -> Tensor:
            result = loss(*inputs, **named)
            first: Tensor = result[0] if isinstance(result, tuple) else result
            return first

        return step

    home = "transformers" if "CrossEntropy" in name else "chunked_loss"
    return {
        "lossd": lambda: build(f"lossd.torch.{name}"),
        "liger": lambda: build(f"liger_kernel.{home}.Liger{name}"),
    }


def scorers(loss: Callable[[Scorer], Tensor], entropy: bool) -> dict[str, Callable[[], Step]]:
    """The fused heads that return log-probabilities and leave the loss to the trainer."""
    extra = ("entropy",) if entropy else ()

    def by_lossd() -> Scorer:
        function = find("lossd.torch.logprobs")
        return lambda x, w, ids: function(x, w, ids, outputs=("logp", *extra)).logp

    def by_trl() -> Scorer:
        apply = find("trl.kernels.ChunkedLogProbFunction").apply
        return lambda x, w, ids: apply(
            x.flatten(0, -2), w, None, ids.flatten(), 1.0, 32768, None, 1.0, extra
        )[0].view(ids.shape)

    def by_verl() -> Scorer:
        head = find("verl.utils.experimental.torch_functional.FusedLinearForPPO")()
        return lambda x, w, ids: head(x, w, ids)[0]

    def by_liger() -> Scorer:
        apply = find("liger_kernel.ops.LigerFusedLinearScaledCrossEntropyFunction").apply
        return lambda x, w, ids: -apply(x.flatten(0, -2), w, ids.flatten()).view(ids.shape)

    def by_cce() -> Scorer:
        function = find("cut_cross_entropy.linear_cross_entropy")
        return lambda x, w, ids: -function(x, w, ids, reduction="none", filter_eps=None)

    def build(make: Callable[[], Scorer]) -> Step:
        return functools.partial(loss, make())

    makers = {"lossd": by_lossd, "trl": by_trl, "verl": by_verl, "liger": by_liger, "cce": by_cce}
    return {name: functools.partial(build, make) for name, make in makers.items()}


def score(tokens: int) -> Workload:
    """Log-probabilities without gradients, as for a reference model."""
    x, w, ids = (tensor.detach() for tensor in model(tokens, 4096))
    fused = scorers(lambda scorer: scorer(x, w, ids).mean(), entropy=False)
    return Workload([], [(x, w)], 0, lambda logits: pick(logits(x, w), ids).mean(), fused)


def logprobs(tokens: int) -> Workload:
    return logprobs_of(*model(tokens, 4096))


def logprobs_of(x: Tensor, w: Tensor, ids: Tensor) -> Workload:
    """Log-probabilities and entropy, then the trainer's own clipped objective."""
    old, advantages = behaviour_logps(x, w, ids), randn(len(x), 1).float()
    entropies: list[Tensor] = []

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        z = logits(x, w)
        entropies[:] = [(z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)).detach()]
        return clipped_objective(pick(z, ids), old, advantages).mean()

    fused = scorers(
        lambda scorer: clipped_objective(scorer(x, w, ids), old, advantages).mean(), True
    )
    return Workload([x, w], [(x, w)], ids.numel(), plain, fused)


def ce(tokens: int) -> Workload:
    x, w, ids = model(tokens, 4096)
    x, ids = x.detach().flatten(0, 1).requires_grad_(), ids.flatten()
    fused = scorers(lambda scorer: -scorer(x, w, ids).mean(), entropy=False)
    fused |= classes("FusedLinearCrossEntropyLoss", {}, w, x, ids)
    return Workload([x, w], [(x, w)], len(x), lambda logits: -pick(logits(x, w), ids).mean(), fused)


def grpo(tokens: int, vocab: int = VOCAB) -> Workload:
    """With a reference head and a KL term."""
    x, w, ids = model(tokens, 4096, vocab)
    ref_x, ref_w = drifted(x, w)
    old, advantages = behaviour_logps(x, w, ids), randn(len(x)).float()

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        logp = pick(logits(x, w), ids)
        gap = pick(logits(ref_x, ref_w), ids) - logp
        return (
            clipped_objective(logp, old, advantages[:, None]) + 0.04 * (gap.expm1() - gap)
        ).mean()

    inputs = (x, w, ids, torch.ones_like(ids), advantages, None, None, old, ref_x, ref_w)
    fused = classes("FusedLinearGRPOLoss", {}, *inputs)
    return Workload([x, w], [(x, w), (ref_x, ref_w)], ids.numel(), plain, fused)


def rollout(tokens: int) -> Workload:
    """Ragged completions, padded to twice `tokens`. A quarter of them have no advantage."""
    x, w, ids = model(2 * tokens, 3584, 152_064, 2 * LENGTH)
    lengths = (2048 * 0.1 ** torch.linspace(0, 1, len(x))).long().cuda()
    mask = torch.arange(x.shape[1], device="cuda") < lengths[:, None]
    old = behaviour_logps(x, w, ids)
    advantages = randn(len(x)).float() * (torch.arange(len(x), device="cuda") % 4 != 3)
    live = mask.nonzero(as_tuple=True)

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        logp = pick(logits(x[live], w), ids[live])
        return clipped_objective(logp, old[live], advantages[live[0]]).mean()

    options = {"beta": 0.0, "use_ref_model": False}
    fused = classes(
        "FusedLinearGRPOLoss", options, x, w, ids, mask.long(), advantages, old_per_token_logps=old
    )
    moving = int(advantages[live[0]].count_nonzero())
    return Workload([x, w], [(x.detach()[live], w)], moving, plain, fused)


def dpo(tokens: int) -> Workload:
    x, w, ids = model(tokens, 4096)
    ref_x, ref_w = drifted(x, w)

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        gains = (pick(logits(x, w), ids) - pick(logits(ref_x, ref_w), ids)).sum(1).view(2, -1)
        return -logsigmoid(0.1 * (gains[0] - gains[1])).mean()

    fused = classes("FusedLinearDPOLoss", {}, w, x, ids, None, ref_x, ref_w)
    return Workload([x, w], [(x, w), (ref_x, ref_w)], ids.numel(), plain, fused)


def kto(tokens: int) -> Workload:
    """A narrow head with a bias, where what surrounds the products weighs the most."""
    x, w, ids = model(tokens, 1024, length=LENGTH // 2)
    bias = randn(VOCAB, std=0.5).requires_grad_()
    reference = drifted(x, w, bias)
    chosen, kl = torch.arange(len(x), device="cuda") % 2 == 0, torch.tensor([0.1], device="cuda")

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        gains = (pick(logits(x, w, bias), ids) - pick(logits(*reference), ids)).sum(1)
        return torch.sigmoid(0.1 * (gains - kl) * (1 - 2 * chosen.float())).mean()

    fused = classes(
        "FusedLinearKTOLoss", {"use_ref_model": True}, x, w, ids, bias, chosen, *reference, kl
    )
    products = [(x, w), (reference[0], reference[1])]
    return Workload([x, w, bias], products, ids.numel(), plain, fused, "384MiB")


def distil(tokens: int) -> Workload:
    """Half the tokens, a student of width 2,048 and a teacher of 4,096."""
    x, w, ids = model(tokens // 2, 2048)
    x, ids = x.detach().flatten(0, 1).requires_grad_(), ids.flatten()
    teacher = randn(len(x), 4096), randn(VOCAB, 4096, std=3 / 64)

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        log_q, log_p = logits(x, w).log_softmax(-1), logits(*teacher).log_softmax(-1)
        log_m = torch.log(0.5 * log_q.exp() + 0.5 * log_p.exp())
        soft = sum((each.exp() * (each - log_m)).sum() for each in (log_q, log_p)) / 2
        return (soft - log_q.gather(1, ids[:, None]).sum()) / (2 * len(ids))

    fused = classes("FusedLinearJSDLoss", {}, x, w, *teacher, ids)
    return Workload([x, w], [(x, w), teacher], len(x), plain, fused, "1.5GiB")


WORKLOADS = {make.__name__: make for make in (score, logprobs, ce, grpo, rollout, dpo, kto, distil)}
