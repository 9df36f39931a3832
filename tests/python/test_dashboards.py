"""Debian's Prometheus scrapes a real server, and answers every query that is shipped."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import lossd
from draws import draw, plain_grpo
from prometheus import Prometheus
from scrapes import Watched
from servers import wait_until
from test_fp8 import fp8
from test_sampling import sampled

ROOT = Path(__file__).resolve().parents[2]
DASHBOARDS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(ROOT.glob("deploy/grafana/dashboards/*.json"))
}
QUERIES = [
    (board["title"], panel["title"], target["expr"])
    for board in DASHBOARDS.values()
    for panel in board["panels"]
    for target in panel["targets"]
]

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")


def expression_of(title):
    (expression,) = (query for _, panel, query in QUERIES if panel == title)
    return expression


def train(address):
    """One step of each of five runs. Returns what GRPO's client was given."""
    with lossd.connect(address, run="pairs"):
        draw("FusedLinearDPOLoss").run()
    with lossd.connect(address, run="sampled"), sampled():
        plain_grpo().run()
    with lossd.connect(address, run="fp8"), fp8():
        plain_grpo().run()
    with lossd.connect(address, run="reported"):
        lossd.report(tokens=100, clip_ratio=0.5, kl=-0.25, loss=math.nan)
        lossd.report(tokens=100, sampler_mismatch=0.01, reward=1)
    with lossd.connect(address, run="policy"):
        return plain_grpo().run().outputs


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with Watched() as server, contextlib.closing(Prometheus(server.metrics, folder)) as prometheus:
        prometheus.wait()
        # A rate needs two scrapes that both hold the series, with steps between them.
        train(server.address)
        deadline = time.monotonic() + 120
        while not prometheus.query('increase(lossd_run_steps_total{run="policy"}[5m]) > 2'):
            assert time.monotonic() < deadline, prometheus.log.read_text()
            outputs = train(server.address)
            time.sleep(0.2)
        yield server, prometheus, outputs


def test_every_query_of_both_dashboards_returns_data(stack):
    _, prometheus, _ = stack
    assert {board for board, _, _ in QUERIES} == {"Training", "Service"}
    for board, panel, expression in QUERIES:
        assert any(map(math.isfinite, prometheus.query(expression))), (board, panel)


def test_the_selectors_list_the_runs_and_servers(stack):
    server, prometheus, _ = stack
    want = {
        "training": ["fp8", "pairs", "policy", "reported", "sampled"],
        "service": [server.metrics],
    }
    for name, board in DASHBOARDS.items():
        query = board["templating"]["list"][1]["query"]
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        assert prometheus.api(f"label/{label}/values", **{"match[]": series}) == want[name]


def test_clip_ratio_and_kl_come_first_and_equal_what_the_client_got(stack):
    _, prometheus, (_, kl, clip_ratio) = stack
    assert [panel["title"] for panel in DASHBOARDS["training"]["panels"][:2]] == [
        "Clip ratio",
        "KL",
    ]
    assert min(kl, clip_ratio) > 0
    for run, want in {"policy": (float(clip_ratio), float(kl)), "reported": (0.5, -0.25)}.items():
        for titles in (("Clip ratio", "KL"), ("Latest clip ratio", "Latest KL")):
            got = [prometheus.query(expression_of(title), run) for title in titles]
            assert got == [[pytest.approx(value, rel=1e-6)] for value in want], (run, titles)


def test_a_nan_sets_off_its_alert_and_no_other(stack):
    _, prometheus, _ = stack
    want = {"alertname": "LossdNonFiniteLoss", "run": "reported", "severity": "critical"}
    assert wait_until(prometheus.firing) == [want]


def test_promtool_finds_nothing_in_the_metrics(stack):
    text = stack[0].scrape().text
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_manual_and_the_alerts_name_only_real_metrics_and_the_manual_all(stack):
    with Watched(device="cpu,cpu") as sharded, lossd.connect(sharded.address):
        plain_grpo().run()
        text = stack[0].scrape().text + sharded.scrape().text
    families = set(re.findall(r"^# TYPE (lossd_\w+)", text, re.MULTILINE))
    manual = (ROOT / "docs/metrics.md").read_text()
    listed = set(re.findall(r"`(lossd_[a-z0-9_]+)`", manual))
    for quantity in re.findall(r"^\| `(lossd_\w+)` \| (?:yes|no) ", manual, re.MULTILINE):
        listed |= {f"{quantity}_sum_total", f"{quantity}_weight_total"}
    assert listed == families
    rules = (ROOT / "deploy/prometheus/alerts.yaml").read_text()
    assert set(re.findall(r"(?<!:)\blossd_\w+", rules)) <= families
    assert all(f"`{alert}`" in manual for alert in re.findall(r"alert: (\w+)", rules))
