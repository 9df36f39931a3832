"""Times TRL's SFT and DPO trainers with their own head and with `lossd.trl.attach`.

The model has random weights, and the trainers have their default settings.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
import time
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl

import lossd.trl
from model import MODELS, build

WORDS = 2000  # of the tokenizer; the head has all of Qwen 3's vocabulary
WARM_UP = 2  # steps, the first of which allocates the optimiser's state


class Meter(transformers.TrainerCallback):  # type: ignore[misc]
    """Records each step's time and peak memory."""

    def __init__(self) -> None:
        self.ms: list[float] = []
        self.peaks: list[int] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ms.append((time.perf_counter() - self.began) * 1e3)
        self.peaks.append(torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0)


def tokenizer() -> Any:
    words = {word: index for index, word in enumerate(["<pad>", "<eos>", *map(str, range(WORDS))])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def dataset(kind: str, rows: int, length: int) -> Any:
    """Texts of between half of `length` and all of it. A quarter of a DPO text is its prompt."""
    generator = torch.Generator().manual_seed(0)

    def text(most: int) -> str:
        size = int(torch.randint(most // 2, most, (), generator=generator))
        return " ".join(map(str, torch.randint(WORDS, (size,), generator=generator).tolist())) + " "

    parts = {"prompt": length // 4, "chosen": length * 3 // 4, "rejected": length * 3 // 4}
    parts = {"text": length} if kind == "sft" else parts
    return datasets.Dataset.from_list(
        [{name: text(most) for name, most in parts.items()} for _ in range(rows)]
    )


def train(kind: str, attached: bool, options: argparse.Namespace) -> tuple[float, float, float]:
    """The median step's ms, the peak's MiB and the mean loss."""
    gpu = torch.cuda.is_available()
    before = torch.cuda.memory_allocated() if gpu else 0  # such as cuBLAS's, from an earlier run

    def model() -> Any:
        torch.manual_seed(0)
        return build(options.model, "cuda" if gpu else "cpu").to(getattr(torch, options.dtype))

    steps, batch = WARM_UP + options.steps, options.batch if kind == "sft" else options.batch // 2
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        settings = (trl.SFTConfig if kind == "sft" else trl.DPOConfig)(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            max_length=options.length,
            bf16=gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = (trl.SFTTrainer if kind == "sft" else trl.DPOTrainer)(
            model(),
            args=settings,
            train_dataset=dataset(kind, steps * batch, options.length),
            processing_class=tokenizer(),
            callbacks=[meter],
            **({"ref_model": model()} if kind == "dpo" else {}),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if attached:
            lossd.trl.attach(trainer)
        loss = trainer.train().training_loss
    return (
        statistics.median(meter.ms[WARM_UP:]),
        (max(meter.peaks[WARM_UP:]) - before) / 2**20,
        loss,
    )


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="0.6B" if gpu else "toy")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="of the parameters"
    )
    parser.add_argument("--batch", type=int, default=8 if gpu else 2, help="sequences in a step")
    parser.add_argument(
        "--length", type=int, default=2048 if gpu else 16, help="the most tokens in each"
    )
    parser.add_argument(
        "--steps", type=int, default=5 if gpu else 1, help="timed steps of each run"
    )
    options = parser.parse_args()
    datasets.disable_progress_bars()

    print("| Trainer | Head | ms a step | Peak MiB | Loss |\n|---|---|---:|---:|---:|")
    for kind in ("sft", "dpo"):
        for attached in (False, True):
            ms, peak, loss = train(kind, attached, options)
            head = "lossd" if attached else "TRL"
            print(f"| {kind.upper()} | {head} | {ms:.0f} | {peak:,.0f} | {loss:.4f} |", flush=True)
            gc.collect()  # A trainer refers to itself, and would keep its model.


if __name__ == "__main__":
    main()
