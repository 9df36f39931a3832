"""Draws time against memory: python bench/chart.py RESULTS.json CHART.png."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

TITLES = {"logprobs": "Log-probabilities, entropy and a clipped objective", "ce": "Cross-entropy"}
NAMES = {
    "lossd": "lossd's default",
    "trl": "TRL",
    "unsloth": "Unsloth",
    "liger": "Liger-Kernel",
    "compile": "torch.compile",
    "cce": "Cut Cross-Entropy",
}


def draw(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (workload, title) in zip(
        figure.subplots(1, 2, sharey=True), TITLES.items(), strict=True
    ):
        points = {
            row["contender"]: (max(row["mebibytes"], 128), row["ms"])
            for row in results["curve"]
            if row["workload"] == workload and "ms" in row
        }
        curve = sorted(point for name, point in points.items() if name.startswith("lossd"))
        axes.plot(*zip(*curve, strict=True), ".-", linewidth=2.5, label="lossd, by workspace")
        for name, point in points.items():
            if "@" not in name:
                axes.plot(*point, "o", color="C0" if name == "lossd" else "C1", markersize=8)
                offset = (-40, -16) if name == "lossd" else (0, 8)
                align = "center"
                axes.annotate(
                    NAMES.get(name, name), point, offset, textcoords="offset points", ha=align
                )
        axes.set(title=title, xscale="log", xlabel="MiB beyond the inputs and gradients")
        ticks = [256, 1024, 4096, 16384]
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.margins(0.12)
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="ms, forward and backward")
    figure.axes[0].legend(loc="lower left")
    tokens = results["curve"][0]["tokens"]
    figure.suptitle(f"{tokens:,} tokens, H = 4,096, V = 128,256, bf16, {results['gpu']}")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
