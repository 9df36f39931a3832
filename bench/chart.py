"""Draws time and memory against tokens: python bench/chart.py RESULTS.json CHART.png."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(results: dict[str, Any], path: Path) -> None:
    rows = [row for row in results["scaling"] if "ms" in row]
    figure = Figure(figsize=(10, 4), layout="constrained")
    time, memory = figure.subplots(1, 2, sharex=True)
    for contender in dict.fromkeys(row["contender"] for row in rows):
        own = [row for row in rows if row["contender"] == contender]
        tokens = [row["tokens"] for row in own]
        style = {"label": contender, "marker": "o", "linewidth": 3 if "lossd" in contender else 1.2}
        time.plot(tokens, [1e3 * row["ms"] / row["tokens"] for row in own], **style)
        memory.plot(tokens, [row["mebibytes"] / 1024 for row in own], **style)
    ticks = sorted({row["tokens"] for row in rows})
    for axes, label in ((time, "microseconds per token"), (memory, "peak GiB above the inputs")):
        axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel=label)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    time.set_yticks([4, 5, 6, 8, 12, 20], ["4", "5", "6", "8", "12", "20"])
    memory.set_yticks([1, 2, 4, 8, 16, 32], ["1", "2", "4", "8", "16", "32"])
    figure.legend(*time.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"Cross-entropy and its gradients, H = 4,096, V = 128,256, {results['gpu']}")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
