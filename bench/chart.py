"""Draws time against memory: python bench/chart.py RESULTS.json CHART.png."""

from __future__ import annotations

import json
import statistics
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
    measured = {row["workload"] for row in results["curve"]}
    titles = {workload: title for workload, title in TITLES.items() if workload in measured}
    figure = Figure(figsize=(4 + 4 * len(titles), 4.2), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, (workload, title) in zip(panels, titles.items(), strict=True):
        rows = [row for row in results["curve"] if row["workload"] == workload and "ms" in row]
        points = {row["contender"]: (max(row["mebibytes"], 128), row["ms"]) for row in rows}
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
        floor = statistics.median(row["floor_ms"] for row in rows)
        axes.axhline(floor, color="grey", linestyle="--", label="The bf16 GEMMs alone")
        axes.set(title=title, xlabel="MiB beyond the inputs and gradients")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.margins(0.12)
        axes.set_ylim(0, 1.15 * max(ms for _, ms in points.values()))
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="ms, forward and backward")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    tokens = results["curve"][0]["tokens"]
    figure.suptitle(f"{tokens:,} tokens, H = 4,096, V = 128,256, bf16, {results['gpu']}")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
