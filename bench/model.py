"""Trains a Hugging Face model with random weights: unpatched, with Liger-Kernel, and with lossd.

Prints tokens per second and peak memory as a Markdown table.
"""

from __future__ import annotations

import argparse
import gc
import importlib.metadata
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import lossd
from measure import milliseconds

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
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    fused = LigerFusedLinearCrossEntropyLoss()

    def loss(ids: Tensor) -> Tensor:
        hidden = model.model(input_ids=ids).last_hidden_state
        labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
        result: Tensor = fused(model.lm_head.weight, hidden.flatten(0, 1), labels.flatten())
        return result

    return loss


def lean(model: Any) -> Loss:
    return lossd.torch.execution(workspace="1GiB")(own(model))


CONTENDERS = {"unpatched": own, "liger": liger, "lossd": own, "lossd-lean": lean}


class Contest:
    """All contenders take turns at training one model, because a GPU's clock drifts."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        self.model, self.ids = model, ids
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss_of(self, name: str) -> Loss:
        (lossd.hf.patch if name.startswith("lossd") else lossd.hf.unpatch)(self.model)
        return CONTENDERS[name](self.model)

    def first_pass(self, name: str) -> dict[str, Any]:
        """Warms up without an update, and gives what shows that the contenders agree."""
        try:
            loss = self.loss_of(name)(self.ids)
            loss.backward()
            norm = self.model.lm_head.weight.grad.norm(dtype=torch.float32)
            return {"loss": loss.item(), "gradient_norm": norm.item()}
        except Exception as error:
            if name.startswith("lossd"):
                raise
            return {"failure": f"{type(error).__name__}: {str(error).splitlines()[0][:60]}"}
        finally:
            self.model.zero_grad()
            gc.collect()

    def step(self, name: str) -> tuple[float, int]:
        """The milliseconds and the peak bytes of a forward pass, a backward pass and an update."""
        loss = self.loss_of(name)

        def run() -> None:
            loss(self.ids).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

        if not self.ids.is_cuda:
            return milliseconds(run), 0
        torch.cuda.reset_peak_memory_stats()
        return milliseconds(run), torch.cuda.max_memory_allocated()

    def run(self, names: list[str], steps: int) -> dict[str, dict[str, Any]]:
        rows = {name: self.first_pass(name) for name in names}
        able = [name for name in names if "failure" not in rows[name]]
        # The first turn allocates the optimiser's state, and is left out.
        turns = [[self.step(name) for name in able] for _ in range(steps + 1)]
        for name, *taken in zip(able, *turns[1:], strict=True):
            ms = statistics.median(time for time, _ in taken)
            rows[name] |= {
                "tokens_per_second": self.ids.numel() / ms * 1e3,
                "peak_gibibytes": max(peak for _, peak in taken) / 2**30,
                "last_loss": self.first_pass(name).get("loss", float("nan")),
            }
        return rows


def table(rows: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| Loss | Tokens/s | Peak GiB | First loss | Its head gradient's norm | Last loss |",
        "|---|---:|---:|---:|---:|---:|",
    ]
    for name, row in rows.items():
        if "failure" in row:
            lines.append(f"| {name} | {row['failure']} | | | | |")
            continue
        peak = f"{row['peak_gibibytes']:.1f}" if row["peak_gibibytes"] else "not measured"
        lines.append(
            f"| {name} | {row['tokens_per_second']:,.0f} | {peak} | {row['loss']:.4f} "
            f"| {row['gradient_norm']:.4f} | {row['last_loss']:.4f} |"
        )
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
    rows = Contest(model, ids).run(options.contenders, options.steps)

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
    print(", ".join(f"{name} {value}" for name, value in setting.items()), table(rows), sep="\n\n")
    if options.json:
        options.json.write_text(json.dumps({"setting": setting, "results": rows}, indent=1))


if __name__ == "__main__":
    main()
