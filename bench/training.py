"""Trains a pretrained model with exact gradients and with others, for docs/sampling.md and fp8.md.

A finished run is kept in --out and not repeated.
"""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import lossd.torch

SEQUENCES, LENGTH = 4, 64
HELD_OUT = 24  # sequences
EVALUATE_EVERY = 20
# By how often a token occurs in the text that is trained on.
GROUPS = {"0": (0, 0), "1 to 9": (1, 9), "10 or more": (10, 1 << 62)}
MODES = ("exact", "fp8", "sampled", "bf16-logits")

Run = dict[str, Any]


def sequences_of(name: str) -> tuple[Tensor, Tensor]:
    """Python's language reference in pieces [N, LENGTH + 1]: to train on, and held out."""
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))  # Topics overlap.
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"])
    pieces = ids.unfold(0, LENGTH + 1, LENGTH)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    return pieces[HELD_OUT:], pieces[:HELD_OUT]


def load(name: str, device: str) -> Any:
    """Without dropout, so that two runs of one seed differ only in their gradients."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device).eval()


def token_losses(model: Any, batch: Tensor) -> Tensor:
    hidden = model.base_model(batch[:, :-1], use_cache=False).last_hidden_state
    logp = lossd.torch.logprobs(hidden, model.get_output_embeddings().weight, batch[:, 1:]).logp
    assert logp is not None
    return -logp


def loss_from_bf16_logits(model: Any, batch: Tensor) -> Tensor:
    """As most trainers have it. Only the logits and their gradient are rounded."""
    logits = model(batch[:, :-1], use_cache=False).logits.bfloat16().float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@contextlib.contextmanager
def gradients_by(mode: str, seed: int) -> Iterator[None]:
    """FP8 is forced, so that a CPU emulates it."""
    with (
        lossd.torch.backward_mode(
            "exact" if mode == "bf16-logits" else mode, seed=seed if mode == "sampled" else None
        ),
        lossd.torch.execution(plan="fp8" if mode == "fp8" else "auto"),
    ):
        yield


def train(options: argparse.Namespace, mode: str, seed: int) -> Run:
    pieces, held_out = (each.to(options.device) for each in sequences_of(options.model))
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(seed))
    pieces = pieces[order[torch.arange(options.steps * SEQUENCES) % len(pieces)]]
    model = load(options.model, options.device)
    head = model.get_output_embeddings().weight
    start = head.detach().clone()
    optimiser = torch.optim.AdamW(model.parameters(), options.rate, weight_decay=0.01, fused=True)
    run: Run = {"train": [], "held_out": {}, "entries": [], "error": []}

    def evaluate(step: int) -> None:
        with torch.no_grad():
            run["held_out"][step] = token_losses(model, held_out).flatten().cpu()

    evaluate(0)
    for step, batch in enumerate(pieces.split(SEQUENCES), 1):
        rounds = mode == "bf16-logits"
        loss = loss_from_bf16_logits(model, batch) if rounds else token_losses(model, batch).mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        run["train"].append(loss.item())
        if not rounds and (sampling := lossd.torch.last_sampling()):
            run["entries"].append(sampling.entries_per_row)
            run["error"].append(sampling.relative_error)
        if step % EVALUATE_EVERY == 0 or step == options.steps:
            evaluate(step)
            print(mode, seed, step, f"{run['held_out'][step].mean():.4f}", flush=True)
    return run | {
        "counts": pieces.flatten().bincount(minlength=len(head)).cpu(),
        "held_out_ids": held_out[:, 1:].flatten().cpu(),
        "moved": (head.detach() - start).bfloat16().cpu(),
    }


def summary(run: Run, exact: Run) -> dict[str, Any]:
    """`exact` had the same seed, and so the same batches."""
    last = run["held_out"][max(run["held_out"])]
    groups = {}
    for name, (least, most) in GROUPS.items():
        tokens = (run["counts"] >= least) & (run["counts"] <= most)
        moved, wanted = run["moved"][tokens].float(), exact["moved"][tokens].float()
        groups[name] = {
            "rows": int(tokens.sum()),
            "moved": float(moved.norm(dim=1).mean()),
            "cosine_with_exact": float(torch.cosine_similarity(moved, wanted).mean()),
            "held_out_tokens": int(tokens[run["held_out_ids"]].sum()),
            "held_out_loss": float(last[tokens[run["held_out_ids"]]].mean()),
        }
    held_out = {step: float(losses.mean()) for step, losses in run["held_out"].items()}
    return {key: run[key] for key in ("train", "entries", "error")} | {
        "held_out": held_out,
        "groups": groups,
    }


def draw(results: dict[str, list[dict[str, Any]]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    training, held_out, moved = figure.subplots(1, 3)
    width = 0.8 / len(results)
    for index, (mode, runs) in enumerate(results.items()):
        style: dict[str, Any] = {"color": f"C{index}", "linestyle": ("-", "--", ":", "-.")[index]}
        for run in runs:
            means = torch.tensor(run["train"]).unfold(0, 10, 1).mean(1)
            training.plot(range(10, len(run["train"]) + 1), means, **style)
            held_out.plot(*zip(*list(run["held_out"].items())[1:], strict=True), **style)
        heights = [sum(run["groups"][g]["moved"] for run in runs) / len(runs) for g in GROUPS]
        places = [at + width * (index + 0.5) - 0.4 for at in range(len(GROUPS))]
        moved.bar(places, heights, width, color=style["color"], label=mode)
    training.set(xlabel="step", ylabel="training loss, mean of 10 steps")
    held_out.set(xlabel="step", ylabel="held-out loss")
    moved.set(xlabel="occurrences of its token", ylabel="distance that a head row moved")
    moved.set_xticks(range(len(GROUPS)), list(GROUPS))
    figure.legend(loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a causal LM whose head has no bias")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="to train on")
    add("--modes", nargs="+", choices=MODES, default=["exact", "sampled"], help="to compare")
    add("--steps", type=int, default=100, help=f"of {SEQUENCES * LENGTH} tokens")
    add("--rate", type=float, default=5e-5, help="AdamW's")
    add("--seeds", type=int, default=3, help="runs each way")
    add("--out", type=Path, default=Path("build/training"), help="for the runs and the chart")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    def run_of(mode: str, seed: int) -> Run:
        name = f"{Path(options.model).name}-{options.steps}-{options.rate}-{mode}-{seed}.pt"
        if not (options.out / name).exists():
            with gradients_by(mode, seed):
                torch.save(train(options, mode, seed), options.out / name)
        run: Run = torch.load(options.out / name)
        return run

    seeds = range(options.seeds)
    results = {
        mode: [summary(run_of(mode, seed), run_of("exact", seed)) for seed in seeds]
        for mode in options.modes
    }
    (options.out / "results.json").write_text(json.dumps(results, indent=1))
    title = f"{options.model} with AdamW, {options.seeds} seeds each way"
    draw(results, title, options.out / "training.png")
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
