"""The benchmark's workloads. Each is a set of inputs and one step for every contender."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid, pad

from heads import HEADS, Wanted, find, unsloth_function

Step = Callable[[], Tensor]

VOCAB = 128_256
QWEN_VOCAB = 151_936
LENGTH = 1024


@dataclasses.dataclass
class Workload:
    trained: list[Tensor]
    # (hidden, weight) of each unavoidable logits GEMM. The first is trained.
    products: list[tuple[Tensor, Tensor]]
    rows_with_gradient: int
    # The loss in plain PyTorch, given the function that forms fp32 logits.
    plain: Callable[[Callable[..., Tensor]], Tensor]
    # Built on demand, as a peer may not be installed. Several steps are settings of one peer, of
    # which the fastest counts.
    fused: dict[str, Callable[[], list[Step]]]
    lean_workspace: str = "512MiB"
    autocast: bool = False  # to bf16
    kernels: str = "best"  # lossd's
    loss_scale: float = 1.0  # for fp16


def randn(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=std)


def model(
    tokens: int, width: int, vocab: int = VOCAB, length: int = LENGTH
) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states [B, T, H], a weight that gives the logits a spread of 3, and random ids."""
    shape = (max(tokens // length, 1), min(tokens, length))
    hidden, weight = randn(*shape, width), randn(vocab, width, std=3 * width**-0.5)
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocab, shape).cuda()


def peaked_model(tokens: int, lead: float) -> tuple[Tensor, Tensor, Tensor]:
    """A Zipf tail, four favourites with logits near `lead`, and ids drawn from the result."""
    width, each = 4096, 4
    weight = randn(VOCAB, width, std=width**-0.5)
    prior = -1.1 * torch.arange(1, VOCAB + 1, device="cuda").log()
    favourites = torch.multinomial(prior.exp().expand(1024, -1), tokens // 1024 * each)
    favourites = favourites.view(tokens, each)
    rises = (lead - prior[favourites] + randn(tokens, each)).bfloat16()
    hidden = randn(tokens, width, std=1.5) + (rises[..., None] * weight[favourites]).sum(1)
    hidden[:, -1], weight[:, -1] = 16, prior / 16
    hidden = hidden.view(-1, LENGTH, width)
    draws = [rounded_logits(rows, weight).softmax(-1).multinomial(1) for rows in hidden]
    return hidden.requires_grad_(), weight.requires_grad_(), torch.stack(draws)[..., 0]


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


def classes(
    name: str, options: dict[str, Any], *inputs: Any, **named: Any
) -> dict[str, Callable[[], list[Step]]]:
    """lossd's class and Liger-Kernel's, which take the same arguments."""

    def build(path: str) -> list[Step]:
        loss = find(path)(**options)

        def step() -> Tensor:
            result = loss(*inputs, **named)
            first: Tensor = result[0] if isinstance(result, tuple) else result
            return first

        return [step]

    return {
        "lossd": lambda: build(f"lossd.torch.{name}"),
        "liger": lambda: build(f"liger_kernel.chunked_loss.Liger{name}"),
    }


def by_heads(
    x: Tensor, w: Tensor, ids: Tensor, wanted: Wanted, loss: Callable[[Tensor, Any], Tensor]
) -> dict[str, Callable[[], list[Step]]]:
    """`loss` takes the flat log-probabilities and entropy."""

    def build(name: str) -> list[Step]:
        head = HEADS[name](wanted)
        return [lambda: loss(*head(x.flatten(0, -2), w, ids.flatten()))] if head else []

    return {name: functools.partial(build, name) for name in HEADS}


def score(tokens: int) -> Workload:
    """Log-probabilities without gradients, as for a reference model."""
    x, w, ids = (tensor.detach() for tensor in model(tokens, 4096))
    fused = by_heads(x, w, ids, Wanted(), lambda logp, _: logp.mean())
    return Workload([], [(x, w)], 0, lambda logits: pick(logits(x, w), ids).mean(), fused)


def logprobs(tokens: int, width: int = 4096, vocab: int = VOCAB) -> Workload:
    return logprobs_of(*model(tokens, width, vocab))


def logprobs_of(x: Tensor, w: Tensor, ids: Tensor, bonus: float = 0.0) -> Workload:
    """Log-probabilities and entropy, then the trainer's own clipped objective."""
    old = behaviour_logps(x, w.to(x.dtype), ids).flatten()
    advantages = randn(len(x), 1).float().expand(ids.shape).flatten()

    def loss(logp: Tensor, entropy: Tensor) -> Tensor:
        objective = clipped_objective(logp, old, advantages).mean()
        return objective - bonus * entropy.mean() if bonus else objective

    logged: list[Tensor] = []

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        z = logits(x, w).flatten(0, -2)
        entropy = z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)
        logged[:] = [entropy.detach()]
        return loss(pick(z, ids.flatten()), entropy)

    fused = by_heads(x, w, ids, Wanted("trained" if bonus else "logged"), loss)
    trained = [tensor for tensor in (x, w) if tensor.requires_grad]
    return Workload(trained, [(x, w)], ids.numel(), plain, fused)


def in_types(tokens: int, hidden: torch.dtype, weight: torch.dtype) -> Workload:
    """The hidden states hold bf16 values, as those of a bf16 model do."""
    x, w, ids = model(tokens, 4096, QWEN_VOCAB)
    x, w = x.detach().to(hidden), w.detach().to(weight)
    if weight == torch.float32:
        w *= 1 + 1e-3 * torch.randn_like(w)
    workload = logprobs_of(x.requires_grad_(), w.requires_grad_(), ids)
    scale = 4096.0 if hidden == torch.float16 else 1.0
    return dataclasses.replace(workload, autocast=hidden != weight, loss_scale=scale)


def lora(tokens: int) -> Workload:
    """A frozen head."""
    x, w, ids = model(tokens, 4096, QWEN_VOCAB)
    return logprobs_of(x, w.detach(), ids)


def ce(tokens: int, width: int = 4096, vocab: int = VOCAB, cap: float | None = None) -> Workload:
    x, w, ids = model(tokens, width, vocab)
    x, ids = x.detach().flatten(0, 1).requires_grad_(), ids.flatten()

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        z = logits(x, w)
        return -pick(cap * torch.tanh(z / cap) if cap else z, ids).mean()

    def by_lossd() -> list[Step]:
        loss = find("lossd.torch.FusedLinearCrossEntropyLoss")(softcap=cap)
        return [lambda: loss(w, x, ids)]

    def by_liger() -> list[Step]:
        loss = find("liger_kernel.transformers.functional.liger_fused_linear_cross_entropy")
        return [
            functools.partial(loss, x, w, ids, softcap=cap, chunk_mem_const=c) for c in (4, 8, 16)
        ]

    def by_unsloth() -> list[Step]:
        loss = unsloth_function("fused_linear_cross_entropy")
        return [lambda: loss(x, w, None, ids, divisor=len(x), logit_softcapping=cap or 0.0)]

    fused = by_heads(x, w, ids, Wanted(softcap=cap), lambda logp, _: -logp.mean())
    fused |= {"lossd": by_lossd, "liger": by_liger, "unsloth": by_unsloth}
    return Workload([x, w], [(x, w)], len(x), plain, fused)


def frozen_ce(tokens: int, rank: int = 0) -> Workload:
    """Cross-entropy on a frozen head, perhaps with LoRA of this rank, padded as lossd.hf does."""
    x, w, ids = model(tokens, 4096, QWEN_VOCAB)
    x, w, ids = x.detach().flatten(0, 1).requires_grad_(), w.detach(), ids.flatten()
    down, up = randn(rank, 4096, std=1 / 64), randn(len(w), rank, std=0.1)

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        z = logits(x, w)
        return -pick(z + logits(linear(x, down), up) if rank else z, ids).mean()

    def by_lossd() -> list[Step]:
        loss = find("lossd.torch.FusedLinearCrossEntropyLoss")()
        adapted = find("lossd.torch.Adapted")

        def step() -> Tensor:
            hidden = torch.cat([x, pad(linear(x, down), (0, -rank % 64))], -1)
            result: Tensor = loss(adapted(w, pad(up, (0, -rank % 64))), hidden, ids)
            return result

        return [step if rank else lambda: loss(w, x, ids)]

    trained = [x, down.requires_grad_(), up.requires_grad_()] if rank else [x]
    return Workload(trained, [(x, w)], len(x), plain, {"lossd": by_lossd})


def divergence(tokens: int) -> Workload:
    """Each token's reverse KL, averaged. The student has width 2,048 and the teacher 4,096."""
    x, w, _ = model(tokens, 2048, QWEN_VOCAB)
    x = x.detach().flatten(0, 1).requires_grad_()
    teacher = randn(len(x), 4096), randn(len(w), 4096, std=3 / 64)

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        log_q = logits(x, w).log_softmax(-1)
        return (log_q.exp() * (log_q - logits(*teacher).log_softmax(-1))).sum(-1).mean()

    def by_lossd() -> list[Step]:
        function = find("lossd.torch.divergence")
        return [lambda: function(x, w, *teacher, beta=1.0).divergence.mean()]

    def by_trl() -> list[Step]:
        apply = find("trl.kernels.chunked_divergence.ChunkedDivergenceFunction").apply
        return [lambda: apply(x, w, None, *teacher, None, 1.0, 1.0)[0].mean()]

    return Workload([x, w], [(x, w), teacher], len(x), plain, {"lossd": by_lossd, "trl": by_trl})


def top_k(tokens: int) -> Workload:
    """As `score`, with the 64 likeliest ids of each token."""
    x, w, ids = (tensor.detach() for tensor in model(tokens, 4096))

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        return logits(x, w).log_softmax(-1).topk(64).values.mean()

    def by_lossd() -> list[Step]:
        function = find("lossd.torch.logprobs")
        return [lambda: function(x, w, ids, top_k=64).top_logp.mean()]

    return Workload([], [(x, w)], 0, plain, {"lossd": by_lossd})


def score_ids(tokens: int) -> Workload:
    """Cross-entropy from a teacher's probabilities of 64 ids a token."""
    x, w, ids = model(tokens, 4096)
    chosen = torch.randint(VOCAB, (ids.numel(), 64), device="cuda")
    teacher = randn(*chosen.shape, std=2).float().softmax(-1)

    def loss(logp: Tensor) -> Tensor:
        return -(teacher * logp).sum(-1).mean()

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        return loss(logits(x, w).flatten(0, -2).log_softmax(-1).gather(-1, chosen))

    fused = by_heads(x, w, ids, Wanted(score_ids=chosen), lambda logp, _: loss(logp))
    return Workload([x, w], [(x, w)], ids.numel(), plain, fused)


def nucleus(logits: Tensor, ids: Tensor) -> Tensor:
    """The token, then the likeliest others that make 95% of its row: 256 at most, -1 to pad."""
    probs = logits.softmax(-1)
    own = probs.gather(-1, ids[:, None])
    top, others = probs.scatter(-1, ids[:, None], 0).topk(255)
    return torch.cat([ids[:, None], others.masked_fill(own + top.cumsum(-1) - top > 0.95, -1)], -1)


def support(tokens: int, entropy: Literal["none", "logged"]) -> Workload:
    """A clipped objective within each token's top-p set, on rows of about 1.2 nats."""
    x, w, ids = peaked_model(tokens, 4.5)
    with torch.no_grad():
        kept = torch.cat([nucleus(rounded_logits(a, w), b) for a, b in zip(x, ids, strict=True)])
    old = behaviour_logps(x, w, ids).flatten()
    advantages = randn(len(x), 1).float().expand(ids.shape).flatten()

    def loss(logp: Tensor) -> Tensor:
        return clipped_objective(logp, old, advantages).mean()

    def plain(logits: Callable[..., Tensor]) -> Tensor:
        z = logits(x, w).flatten(0, -2).gather(-1, kept.clamp(min=0))
        return loss(z.masked_fill(kept < 0, -torch.inf).log_softmax(-1)[:, 0])

    fused = by_heads(x, w, ids, Wanted(entropy, support_ids=kept), lambda logp, _: loss(logp))
    return Workload([x, w], [(x, w)], ids.numel(), plain, fused)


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
    """A narrow head with a bias, where what surrounds the GEMMs weighs the most."""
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


# Each takes the table's number of tokens, of which some have a multiple or a part.
WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "score": score,
    "logprobs": logprobs,
    "bonus": lambda tokens: logprobs_of(*model(tokens, 4096), bonus=0.1),
    "long": lambda tokens: logprobs(3 * tokens, vocab=QWEN_VOCAB),
    "lora": lambda tokens: lora(2 * tokens),
    "micro": lambda tokens: logprobs(tokens // 8, vocab=QWEN_VOCAB),
    "narrow": lambda tokens: logprobs(tokens // 2, 1024, QWEN_VOCAB),
    "master": lambda tokens: in_types(tokens // 2, torch.bfloat16, torch.float32),
    "fp16": lambda tokens: in_types(tokens // 2, torch.float16, torch.float16),
    "fp32": lambda tokens: in_types(tokens // 4, torch.float32, torch.float32),
    "blas": lambda tokens: dataclasses.replace(logprobs(tokens), kernels="blas"),
    "blas-narrow": lambda tokens: dataclasses.replace(
        logprobs(tokens // 2, 1024, QWEN_VOCAB), kernels="blas"
    ),
    "ce": ce,
    "long-ce": lambda tokens: ce(3 * tokens, vocab=QWEN_VOCAB),
    "gemma": lambda tokens: ce(tokens // 2, 2304, 256_000, 30.0),
    "frozen-ce": frozen_ce,
    "lora-head-ce": lambda tokens: frozen_ce(tokens, 16),
    "divergence": divergence,
    "top-k": top_k,
    "score-ids": score_ids,
    "support": lambda tokens: support(tokens, "logged"),
    "support-only": lambda tokens: support(tokens, "none"),
    **{make.__name__: make for make in (grpo, rollout, dpo, kto, distil)},
}
