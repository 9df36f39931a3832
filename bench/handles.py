"""Named heads and gradient sums inside TRL's trainers, on one small layer under a large head.

Prints two Markdown tables: distillation with the teacher's head in the trainer and on a server, and
a trained head over gRPC, with and without gradient accumulation, beside the same in process.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl

import lossd
from measure import Row
from offload import server

Options = argparse.Namespace


def build(options: Options, seed: int) -> Any:
    """An untied head. The layer is narrow inside, so that the head takes most of the time."""
    config = transformers.LlamaConfig(
        vocab_size=options.vocab,
        hidden_size=options.hidden,
        intermediate_size=min(options.hidden, 1024),
        num_hidden_layers=options.layers,
        num_attention_heads=8,
        head_dim=min(options.hidden // 8, 128),
        tie_word_embeddings=False,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    torch.manual_seed(seed)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    with torch.device(options.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def tokenizer() -> Any:
    """The trainers only pad with it, as the data are token ids."""
    words = tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="<eos>"
    )


def token_ids(options: Options, rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, options.vocab, (rows, options.length), generator=generator)


def settings(options: Options, micro_batches: int) -> dict[str, Any]:
    return {
        "output_dir": options.folder,
        "max_steps": options.steps + 1,
        "per_device_train_batch_size": options.batch,
        "gradient_accumulation_steps": micro_batches,
        "optim": "sgd",
        "learning_rate": 1e-2,
        "gradient_checkpointing": False,
        "bf16": False,  # on a GPU the weights are bf16 themselves
        "use_cpu": options.device == "cpu",
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class ReplayingTrainer(trl.DistillationTrainer):  # type: ignore[misc]
    """Distils on fixed completions, since generating them would take nearly all of the time."""

    ids: torch.Tensor

    def _prepare_inputs(self, batch: object) -> dict[str, torch.Tensor]:
        prompt, completion = self.ids[:, :1], self.ids[:, 1:]
        return {
            "prompt_ids": prompt,
            "prompt_mask": torch.ones_like(prompt),
            "completion_ids": completion,
            "completion_mask": torch.ones_like(completion),
        }


def distillation(options: Options) -> Any:
    rows = options.batch * (options.steps + 1)
    trainer = ReplayingTrainer(
        model=build(options, 0),
        teacher_model=build(options, 1),
        args=trl.DistillationConfig(**settings(options, 1)),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["<eos>"] * rows}),
        processing_class=tokenizer(),
    )
    trainer.ids = token_ids(options, options.batch).to(options.device)
    return trainer


def sft(options: Options, micro_batches: int) -> Any:
    ids = token_ids(options, options.batch * micro_batches)
    rows = datasets.Dataset.from_dict({"input_ids": ids.numpy(), "labels": ids.numpy()})
    arguments = trl.SFTConfig(
        **settings(options, micro_batches),
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    return trl.SFTTrainer(
        build(options, 0), arguments, train_dataset=rows, processing_class=tokenizer()
    )


class Meter(transformers.TrainerCallback):  # type: ignore[misc]
    """Times each optimiser step from an idle GPU to an idle GPU. The first one only warms up."""

    def __init__(self, gpu: bool, client: lossd.Client | None) -> None:
        self.gpu, self.client = gpu, client
        self.steps: list[tuple[float, ...]] = []

    def reading(self) -> tuple[float, ...]:
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter(), *(self.client.traffic if self.client else (0, 0))

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        if self.gpu and len(self.steps) == 1:
            torch.cuda.reset_peak_memory_stats()
        self.start = self.reading()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.steps.append(tuple(b - a for a, b in zip(self.start, self.reading(), strict=True)))

    def row(self) -> Row:
        seconds, sent, received = map(statistics.median, zip(*self.steps[1:], strict=True))
        row = {"ms": seconds * 1e3, "sent_mib": sent / 2**20, "received_mib": received / 2**20}
        return row | ({"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if self.gpu else {})


def measure(
    options: Options, make: Callable[[], Any], route: str | None, named: bool = False
) -> Row:
    """`route` is None for TRL's own head, "local" for lossd in process, or a transport."""
    gc.collect()
    torch.cuda.empty_cache()
    trainer = make()
    with contextlib.ExitStack() as stack:
        client = teacher = None
        if route not in (None, "local"):
            client = stack.enter_context(lossd.connect(options.address, transport=route))
            if named:
                teacher = client.put_head("teacher", trainer.teacher_models[None].lm_head.weight)
                stack.callback(client.drop_head, teacher)
        if route is not None:
            stack.callback(lossd.trl.detach, lossd.trl.attach(trainer, teacher_head=teacher))
        meter = Meter(options.device != "cpu", client)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(meter)
        loss = trainer.train().training_loss
    trainer.accelerator.free_memory()
    return meter.row() | {"loss": loss}


def teacher_rows(options: Options) -> dict[str, Row]:
    contenders = {
        "TRL's own": (None, False),
        "lossd in process": ("local", False),
        "lossd on a server, named teacher": (options.transport, True),
    }
    return {
        name: measure(options, lambda: distillation(options), *how)
        for name, how in contenders.items()
    }


def accumulation_rows(options: Options) -> dict[str, Row]:
    rows = {}
    for count in (options.micro_batches, 1):
        local, served = (
            measure(options, functools.partial(sft, options, count), route)
            for route in ("local", "grpc")
        )
        rows[f"{count}, in process"] = local
        rows[f"{count}, over gRPC"] = served | {"ratio": served["ms"] / local["ms"]}
    return rows


PARTS = {
    "teacher": ("Distillation", teacher_rows),
    "accumulation": ("SFT, micro-batches a step", accumulation_rows),
}
COLUMNS = {
    "ms": ("ms a step", ",.0f"),
    "ratio": ("Times that in process", ".2f"),
    "peak_gib": ("Trainer's peak GiB", ".2f"),
    "sent_mib": ("MiB sent a step", ",.1f"),
    "received_mib": ("MiB received", ",.1f"),
    "loss": ("Mean loss", ".4f"),
}


def table(title: str, rows: dict[str, Row]) -> str:
    keys = [key for key in COLUMNS if any(key in row for row in rows.values())]
    lines = [f"| {title} | {' | '.join(COLUMNS[key][0] for key in keys)} |"]
    lines.append("|---|" + "---:|" * len(keys))
    for name, row in rows.items():
        cells = [format(row[key], COLUMNS[key][1]) if key in row else "" for key in keys]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 16")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a micro-batch")
    parser.add_argument("--length", type=int, default=2048, help="tokens in each")
    parser.add_argument("--micro-batches", type=int, default=16, help="in an accumulated step")
    parser.add_argument("--steps", type=int, default=2, help="timed steps of each contender")
    parser.add_argument("--transport", default="auto", help="to the named teacher's server")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--json", type=Path, help="a file to write the results to")
    options = parser.parse_args()
    if min(options.batch, options.length - 1, options.steps, options.micro_batches - 1) < 1:
        parser.error("want --batch and --steps from 1, and --length and --micro-batches from 2")

    transformers.logging.set_verbosity_error()
    device = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(
        f"{device}, torch {torch.__version__}, TRL {trl.__version__}: a head of {options.vocab:,} "
        f"by {options.hidden:,}, and {options.batch * options.length:,} tokens a micro-batch"
    )
    results = {}
    with (
        server(device=options.device) as options.address,
        tempfile.TemporaryDirectory() as options.folder,
    ):
        for part in options.parts:
            title, rows_of = PARTS[part]
            results[part] = rows_of(options)
            print(f"\n{table(title, results[part])}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
