"""Draws time against memory: python bench/chart.py RESULTS.json CHART.png."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

TITLES = {"logprobs": "Log-probabilities, entropy and a clipped objective", "ce": "Cross-entropy"}
CURVES = {"lossd": "lossd, exact", "lossd-fp8": "lossd, FP8 gradients"}
NAMES = {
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
        for index, (mode, label) in enumerate(CURVES.items()):
            curve = sorted(at for name, at in points.items() if name.partition("@")[0] == mode)
            if curve:
                axes.plot(
                    *zip(*curve, strict=True), ".-", color=f"C{2 * index}", label=label, lw=2.5
                )
                axes.plot(*points[mode], "o", color=f"C{2 * index}", markersize=9)
        for name, point in points.items():
            if not name.startswith("lossd"):
                axes.plot(*point, "s", color="C1", markersize=7)
                label = NAMES.get(name, name)
                axes.annotate(label, point, (0, 8), textcoords="offset points", ha="center")
        axes.set(title=title, xscale="log", xlabel="MiB beyond the inputs and gradients")
        ticks = [256, 1024, 4096, 16384]
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.margins(0.12)
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="ms, forward and backward")
    figure.axes[0].legend(loc="lower left", title="By workspace; the large dot is the default")
    tokens = results["curve"][0]["tokens"]
    figure.suptitle(f"{tokens:,} tokens, H = 4,096, V = 128,256, bf16, {results['gpu']}")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
