"""Entries per row and gradient error, sampled and in FP8, on a pretrained model's rows."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import lossd.torch
import training

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "A train goes 180 km in 2.5 hours. How fast is it? Explain each step.",
    "Tell a short story about a lighthouse.",
)
ANSWERS, NEW_TOKENS = 4, 64  # to each question, and their length
EXPONENTS = (-10, -12, -14)


def own_samples(name: str, model: Any) -> tuple[Tensor, Tensor]:
    """Hidden states [N, H] and ids [N] of answers drawn at temperature 1."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows, ids = [], []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(
            **given.to(model.device),
            do_sample=True,
            top_k=0,
            max_new_tokens=NEW_TOKENS,
            num_return_sequences=ANSWERS,
        )
        start = given["input_ids"].shape[1]
        ends = (tokens[:, start:] == tokenizer.eos_token_id).long()
        live = ends.cumsum(1) == ends
        rows.append(model.base_model(tokens).last_hidden_state[:, start - 1 : -1][live])
        ids.append(tokens[:, start:][live])
    return torch.cat(rows), torch.cat(ids)


def ordinary_text(name: str, model: Any) -> tuple[Tensor, Tensor]:
    pieces = training.sequences_of(name)[1].to(model.device)
    hidden = model.base_model(pieces[:, :-1]).last_hidden_state
    return hidden.flatten(0, 1), pieces[:, 1:].flatten()


def report(hidden: Tensor, weight: Tensor, ids: Tensor) -> None:
    """Values are bf16's, but arithmetic is wider unless noted, so each error has one cause."""
    hidden, weight = (each.bfloat16().float().requires_grad_() for each in (hidden, weight))
    advantages = torch.randn_like(hidden[:, 0])

    def gradients(logp: Tensor | None) -> tuple[Tensor, ...]:
        assert logp is not None
        return torch.autograd.grad(logp @ advantages.to(logp.dtype), (hidden, weight))

    def plain(logits: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return gradients(logits().log_softmax(-1).gather(1, ids[:, None])[:, 0])

    def error(got: tuple[Tensor, ...]) -> float:
        return max(float((a - b).norm() / b.norm()) for a, b in zip(got, exact, strict=True))

    def describe(name: str, got: tuple[Tensor, ...]) -> None:
        traded = lossd.torch.last_sampling()
        assert traded is not None
        print(
            f"  {name}: {traded.entries_per_row:.0f} entries a row, error {error(got):.1e},"
            f" estimate {traded.relative_error:.1e}"
        )

    exact = plain(lambda: hidden.double() @ weight.double().T)
    rounded = error(plain(lambda: (hidden @ weight.T).bfloat16().float()))
    entropy = lossd.torch.logprobs(hidden.detach(), weight.detach(), ids, outputs=("entropy",))
    assert entropy.entropy is not None
    print(f"  {len(ids)} rows, {entropy.entropy.mean():.2f} nats, bf16 logits err by {rounded:.1e}")
    modes: list[tuple[str, str, dict[str, Any]]] = [
        (f"2^{exponent}", "sampled", {"threshold": 2.0**exponent, "seed": 0})
        for exponent in EXPONENTS
    ]
    for name, mode, options in [*modes, ("fp8", "fp8", {})]:
        with lossd.torch.backward_mode(mode, **options), lossd.torch.execution(plan=mode):
            describe(name, gradients(lossd.torch.logprobs(hidden, weight, ids).logp))
    with lossd.torch.backward_mode("fp8"), lossd.torch.execution(plan="fp8"):
        describe(
            "fp8, in bf16",
            gradients(lossd.torch.logprobs(hidden.bfloat16(), weight.bfloat16(), ids).logp),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal LM")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="to run on")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = training.load(options.model, options.device)
    chats = transformers.AutoTokenizer.from_pretrained(options.model).chat_template
    for source in (own_samples, ordinary_text) if chats else (ordinary_text,):
        print(source.__name__.replace("_", " "), flush=True)
        with torch.no_grad():
            hidden, ids = source(options.model, model)
        report(hidden, model.get_output_embeddings().weight.detach(), ids)


if __name__ == "__main__":
    main()
