"""Draws the figure of docs/bad-steps.md from a Prometheus that has just seen examples/bad_steps.py.

python scripts/plot_bad_steps.py http://127.0.0.1:9090 docs/bad-steps.png
"""

from __future__ import annotations

import json
import sys
import time
import urllib.parse
import urllib.request

from matplotlib.figure import Figure

SECONDS = 420  # a little more than the example takes
RUNS = ("healthy", "outlier", "collapse", "mismatch", "nan")
PANELS = {  # by the alert that watches each
    "LossdRatioOutlier": ("Largest importance ratio", "lossd_importance_ratio_max"),
    "LossdNonFiniteLoss": ("Non-finite steps", "lossd_non_finite_total"),
    "LossdEntropyCollapse": ("Entropy over 5 minutes, nats", "run:lossd_entropy:mean5m"),
    "LossdSamplerMismatch": ("Mismatch over 5 minutes, nats", "run:lossd_sampler_mismatch:mean5m"),
}


def series(url: str, query: str, start: int) -> dict[str, list[tuple[float, float]]]:
    """Each run's points, as seconds since `start` and values."""
    span = {"query": query, "start": start, "end": start + SECONDS, "step": 1}
    with urllib.request.urlopen(
        f"{url}/api/v1/query_range?{urllib.parse.urlencode(span)}"
    ) as reply:
        found = json.load(reply)["data"]["result"]
    return {
        each["metric"]["run"]: [(at - start, float(value)) for at, value in each["values"]]
        for each in found
    }


def draw(url: str, path: str) -> None:
    start = int(time.time()) - SECONDS
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True)
    for axes, (alert, (title, query)) in zip(grid.flat, PANELS.items(), strict=True):
        runs = series(url, query, start)
        for run in RUNS:
            axes.plot(*zip(*runs[run], strict=True), label=run)
        firing = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
        for run, points in series(url, firing, start).items():
            axes.axvspan(points[0][0], points[-1][0], color=f"C{RUNS.index(run)}", alpha=0.1)
        axes.set_title(f"{title}\nshaded: {alert} fires", fontsize=10)
    grid[0, 0].set_yscale("log")
    grid[0, 0].legend(title="run", loc="upper right")
    figure.supxlabel("Seconds", fontsize=10)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    draw(*sys.argv[1:])
