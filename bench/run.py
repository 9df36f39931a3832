"""Measures lossd beside whichever peers are installed. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import measure
import offload
import sampling
import shards
import small
import tensor_parallel
from measure import Row
from workloads import WORKLOADS

CONTENDERS = "lossd,lossd-lean,lossd-fp8,compile,eager,liger,trl,unsloth,verl,cce"
CURVE = ("512MiB", "1GiB", "1.5GiB", "3GiB", "4GiB", "5GiB")  # beside the default
PACKAGES = ("torch", "liger-kernel", "trl", "unsloth-zoo", "verl", "cut-cross-entropy")
PARTS = (
    "table",
    "curve",
    "matrices",
    "short",
    "sampling",
    "offload",
    "shards",
    "tensor-parallel",
    "cpu",
)


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs in a new process, so that no measurement inherits another's caches or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def versions() -> dict[str, str]:
    installed = {
        each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    return {name: installed[name] for name in PACKAGES if name in installed}


def describe(row: Row) -> str:
    if "failure" in row:
        return "{workload:14}{contender:18}did not run: {failure}".format(**row)
    if "contender" not in row:
        return "  ".join(
            f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items()
        )
    error = "" if row["error"] is None else f"  error {row['error']:.1e}"
    figures = "{workload:14}{contender:18}{ms:8.1f} ms {0:6.2f}x floor {mebibytes:6.0f} MiB"
    return figures.format(row["ms"] / row["floor_ms"], **row) + error


def main() -> None:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--parts", type=names, default=",".join(PARTS), help="what to measure")
    parser.add_argument("--workloads", type=names, default=",".join(WORKLOADS), help="to measure")
    parser.add_argument("--contenders", type=names, default=CONTENDERS, help="who takes part")
    parser.add_argument("--tokens", type=int, default=16_384, help="of the table and the curve")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="for results.json and curve.png"
    )
    options = parser.parse_args()
    for given, known in (
        (options.parts, PARTS),
        (options.workloads, WORKLOADS),
        (options.contenders, names(CONTENDERS)),
    ):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"got {unknown[0]!r}, want one of {', '.join(known)}")

    curve = [f"lossd@{size}" for size in CURVE]
    if "lossd-fp8" in options.contenders:
        curve += [f"lossd-fp8@{size}" for size in CURVE[:2]]
    curve += [name for name in options.contenders if name not in ("lossd-lean", "eager")]
    jobs: dict[str, list[tuple[Any, ...]]] = {
        "table": [
            (measure.measure, name, options.tokens, options.contenders)
            for name in options.workloads
        ],
        "curve": [
            (measure.measure, name, options.tokens, curve)
            for name in ("logprobs", "ce")
            if name in options.workloads
        ],
        "matrices": [(small.matrices,)],
        "short": [(small.short_calls,)],
        "sampling": [(sampling.sampling,)],
        "offload": [(offload.offload,)],
        "shards": [(shards.shards,)],
        "tensor-parallel": [(tensor_parallel.tensor_parallel,)],
        "cpu": [(small.cpu,)],
    }
    results: dict[str, Any] = {"gpu": isolated(gpu_name), "versions": versions()}
    print(results["gpu"] or "No GPU, so only the CPU is measured.", results["versions"], flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        for job in jobs[part] if results["gpu"] or part == "cpu" else []:
            rows = isolated(*job)
            print("\n".join(map(describe, rows)), flush=True)
            results.setdefault(part, []).extend(rows)
            (options.out / "results.json").write_text(json.dumps(results, indent=1))
    if "curve" in results:
        import chart

        chart.draw(results, options.out / "curve.png")
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
