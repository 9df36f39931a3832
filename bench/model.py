"""Trains a Hugging Face model with random weights: unpatched, with Liger-Kernel, and with lossd.

Prints tokens per second and peak memory as a Markdown table.
"""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import itertools
import json
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import lossd
from measure import Row, milliseconds

# Qwen 3's shapes. All have its vocabulary of 151,936 and tied embeddings.
MODELS = {
    "toy": (32, 64, 1, 2, 1),
    "0.6B": (1024, 3072, 28, 16, 8),
    "1.7B": (2048, 6144, 28, 16, 8),
}
Loss = Callable[[Tensor], Tensor]


def build(name: str, device: str) -> Any:
    hidden, intermediate, layers, heads, key_value_heads = MODELS[name]
    config = transformers.Qwen3Config(
        vocab_size=151_936,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        head_dim=128,
        tie_word_embeddings=True,
        use_cache=False,
    )
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def own(model: Any) -> Loss:
    return lambda ids: model(input_ids=ids, labels=ids).loss


def liger(model: Any) -> Loss:
    """Only Liger-Kernel's loss, so that all contenders run the same layers."""
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    # Its default chunks have 64 rows on a narrow model. These take about as much memory as lossd.
    fused = functools.partial(liger_fused_linear_cross_entropy, chunk_mem_const=32)

    def loss(ids: Tensor) -> Tensor:
        hidden = model.model(input_ids=ids).last_hidden_state
        labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
        result: Tensor = fused(hidden.flatten(0, 1), model.lm_head.weight, labels.flatten())
        return result

    return loss


def lean(model: Any) -> Loss:
    return lossd.torch.execution(workspace="512MiB")(own(model))


CONTENDERS = {"unpatched": own, "liger": liger, "lossd": own, "lossd-lean": lean}


class Contest:
    """All contenders take turns at training one model, because a GPU's clock drifts."""

    def __init__(self, model: Any, ids: Tensor, names: list[str]) -> None:
        self.model, self.ids = model, ids
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        self.rows: dict[str, Row] = {name: {} for name in names}

    def loss_of(self, name: str) -> Loss:
        (lossd.hf.patch if name.startswith("lossd") else lossd.hf.unpatch)(self.model)
        return CONTENDERS[name](self.model)

    def check(self, name: str, when: str) -> None:
        """A pass without an update, which shows whether the contenders agree."""
        loss = self.loss_of(name)(self.ids)
        loss.backward()
        norm = self.model.lm_head.weight.grad.norm(dtype=torch.float32)
        self.rows[name] |= {f"{when}_loss": loss.item(), f"{when}_gradient_norm": norm.item()}

    def step(self, name: str, timed: bool) -> None:
        """A forward pass, a backward pass and an update."""
        loss, row = self.loss_of(name), self.rows[name]

        def run() -> None:
            loss(self.ids).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

        if self.ids.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        ms = milliseconds(run)
        if not timed:
            return
        row.setdefault("ms", []).append(ms)
        row["tokens_per_second"] = self.ids.numel() / statistics.median(row["ms"]) * 1e3
        if self.ids.is_cuda:
            peak = torch.cuda.max_memory_allocated() / 2**30
            row["peak_gibibytes"] = max(peak, row.get("peak_gibibytes", 0))

    def run(self, steps: int) -> Iterator[None]:
        """Yields whenever `rows` has changed. A contender that fails drops out."""
        turns = [
            functools.partial(self.check, when="first"),
            functools.partial(self.step, timed=False),  # allocates the optimiser's state
            *[functools.partial(self.step, timed=True)] * steps,
            functools.partial(self.check, when="last"),
        ]
        for turn, (name, row) in itertools.product(turns, self.rows.items()):
            if "failure" in row:
                continue
            try:
                turn(name)
            except Exception as error:
                traceback.print_exc()
                row["failure"] = " ".join(f"{type(error).__name__}: {error}".split())[:80]
            self.model.zero_grad()
            yield


def table(rows: dict[str, Row]) -> str:
    columns = {
        "Tokens/s": ("tokens_per_second", ",.0f"),
        "Peak GiB": ("peak_gibibytes", ".1f"),
        "First loss": ("first_loss", ".4f"),
        "Its head gradient's norm": ("first_gradient_norm", ".4f"),
        "Last loss": ("last_loss", ".4f"),
    }
    lines = [f"| Loss | {' | '.join(columns)} |", "|---|" + "---:|" * len(columns)]
    for name, row in rows.items():
        cells = [format(row[key], form) if key in row else "" for key, form in columns.values()]
        failure = f" ({row['failure']})" if "failure" in row else ""
        lines.append(f"| {name}{failure} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="0.6B" if gpu else "toy")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=2048 if gpu else 8, help="tokens in each")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each contender")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, help="a file to write the results to")
    options = parser.parse_args()
    if min(options.batch, options.length - 1, options.steps) < 1:
        parser.error("want a --batch and --steps of at least 1, and a --length of at least 2")

    device = "cuda" if gpu else "cpu"
    torch.manual_seed(0)
    model = build(options.model, device)
    ids = torch.randint(model.config.vocab_size, (options.batch, options.length), device=device)
    contest = Contest(model, ids, options.contenders)

    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    for package in importlib.metadata.distributions(name="liger-kernel"):
        versions.setdefault("liger-kernel", package.version)
    setting = {
        "device": torch.cuda.get_device_name() if gpu else "CPU",
        "model": options.model,
        "batch": options.batch,
        "length": options.length,
        **versions,
    }
    print(", ".join(f"{name} {value}" for name, value in setting.items()), end="\n\n", flush=True)
    for _ in contest.run(options.steps):
        if options.json:
            results = {"setting": setting, "results": contest.rows}
            options.json.write_text(json.dumps(results, indent=1))
    print(table(contest.rows))
    if any("failure" in row for name, row in contest.rows.items() if name.startswith("lossd")):
        sys.exit(1)


if __name__ == "__main__":
    main()
